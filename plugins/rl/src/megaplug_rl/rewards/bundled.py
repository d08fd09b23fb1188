"""The rewards `exact`, `math` and `regex`. Each is built from the argument that follows its name."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from core_hooks import MegaplugError
from megaplug_rl.rewards.formulas import answer_for_parser, truth_for_parser
from megaplug_rl.rewards.ground_truth import final_answer, ground_truth
from megaplug_rl.rewards.unfinished import is_unfinished

type Completion = str | Sequence[Mapping[str, Any]]

_MATH_SECONDS = 5
"""math-verify gets this long to parse or to compare one answer."""


def _text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


class ComparingReward:
    """A reward that compares each answer with the ground truth of its record."""

    def __init__(self, field: str | None) -> None:
        self._field = field

    def check_record(self, fields: Mapping[str, Any]) -> None:
        ground_truth(fields, self._field)

    def _truth(self, columns: Mapping[str, Any], index: int) -> list[str]:
        fields = {name: values[index] for name, values in columns.items() if isinstance(values, list)}
        return ground_truth(fields, self._field)


class ExactReward(ComparingReward):
    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float]:
        answers = (final_answer(_text(completion)) for completion in completions)
        return [float(answer in self._truth(columns, index)) for index, answer in enumerate(answers)]


class MathReward(ComparingReward):
    def __call__(
        self, completions: Sequence[Completion], log_metric: Callable[[str, float], None], **columns: Any
    ) -> list[float]:
        from math_verify import parse, verify
        from math_verify.errors import TimeoutException

        scores = []
        unreadable = 0
        for index, completion in enumerate(completions):
            spellings = self._truth(columns, index)
            truth, result = spellings[0], final_answer(_text(completion))
            if result in spellings:
                scores.append(1.0)
                continue
            expected = parse(truth_for_parser(truth), parsing_timeout=_MATH_SECONDS)
            if not expected:
                raise MegaplugError(f"math-verify finds no result in the ground truth {truth[:60]!r}. Mend the record.")
            question = _text(columns["prompts"][index])
            try:
                answer = parse(answer_for_parser(result), parsing_timeout=_MATH_SECONDS, raise_on_error=True)
                is_right = verify(
                    expected, answer, _decimals(expected[0]), timeout_seconds=_MATH_SECONDS, raise_on_error=True
                )
                scores.append(float(is_right and not is_unfinished(answer, expected, question)))
            except (TimeoutException, Exception):  # noqa: BLE001 - SymPy raises anything for what a model may write.
                # An answer such as 9^9^9^9 is the model's mistake, so it is wrong and is counted, and the run goes on.
                scores.append(0.0)
                unreadable += 1
        log_metric("math_gave_up", unreadable / len(completions))
        return scores


def _decimals(truth: Any) -> int:
    """math-verify rounds to 6 decimals, at which all tiny numbers are equal. So keep at least 4 significant digits."""
    size = abs(float(truth)) if getattr(truth, "is_Number", False) else 0
    return 3 - math.floor(math.log10(size)) if 0 < size < 1e-3 else 6


class RegexReward:
    def __init__(self, pattern: str | None) -> None:
        if not pattern:
            raise MegaplugError("The reward regex needs a pattern, as in 'regex=#### \\d+'.")
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except (re.error, RecursionError, OverflowError) as error:
            raise MegaplugError(f"The reward's pattern {pattern!r} is not valid ({error}). Mend it.") from None

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float]:
        return [float(bool(self._pattern.search(_text(completion)))) for completion in completions]
