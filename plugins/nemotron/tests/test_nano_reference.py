"""The reference convolution and scan, in chunks of 8, against a token-by-token recurrence."""

from pathlib import Path

import pytest

CASES = {
    "one token": {"lengths": [1]},
    "around the chunk size": {"lengths": [7, 8, 9, 1, 3]},
    "boundaries on chunk edges": {"lengths": [8, 16, 8]},
    "a state carried through several chunks": {"lengths": [3, 34, 5]},
    "empty samples": {"lengths": [0, 0, 5, 0, 11, 0]},
    "unpacked rows": {"lengths": [19], "rows": 3},
    "a decay that would overflow if reversed": {"lengths": [5, 20], "decay": 1e4},
}


@pytest.fixture(scope="module")
def errors(megaplug):
    return megaplug.call(Path(__file__).with_name("nano_recurrence.py"), "errors", cases=CASES)


@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_equal_the_recurrence(errors, case):
    assert errors[case] < 1e-8
