"""A packed row computes what its samples compute alone, here and in transformers."""

from pathlib import Path

import pytest

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def compared(megaplug, nano_folder):
    return megaplug.call(Path(__file__).with_name("nano_packing.py"), "compare", folder=str(nano_folder))


@pytest.mark.parametrize("quantity", ["logits", "gradients"])
@pytest.mark.parametrize("against", ["alone", "transformers"])
def test_a_packed_row_equals_its_samples(compared, against, quantity):
    assert compared["errors"][against][quantity] < TOLERANCE


@pytest.mark.parametrize("guess", ["unset", "too large", "too small"])
def test_boundaries_do_not_depend_on_bridges_guess_of_the_row_length(compared, guess):
    assert max(compared["errors"][f"total_tokens {guess}"].values()) < TOLERANCE


@pytest.mark.parametrize("part", ["convolution", "scan"])
def test_the_comparison_fails_when_one_part_alone_loses_its_boundaries(compared, part):
    assert min(compared["errors"][part].values()) > 100 * TOLERANCE


def test_the_mamba_ssm_backend_hands_its_kernel_the_boundaries(compared):
    assert max(compared["errors"]["mamba_ssm"].values()) < TOLERANCE


def test_kernels_are_reported_only_once_they_have_run(compared):
    assert compared["kernels"] == [[], ["PyTorch chunked scan", "PyTorch convolution", "PyTorch group norm"]]
