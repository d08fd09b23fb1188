"""Tell a result from a calculation that is still to be done. math-verify would do it, and find 6*7 equal to 42."""

import math
import re
from typing import Any

_FRACTION = re.compile(r"\\[dt]?frac\{?([\d.]+)\}\{([\d.]+)\}")
_LAYOUT = re.compile(r"\\left|\\right|\\[,;!]|[\s{}$]")
_TIMES = re.compile(r"\\times|\\cdot|[\u00d7\u00b7]")
_OVER = re.compile(r"\\div|÷")

_OPERATION = re.compile(r"[\d)!][-+*][-\d(\\]")
_QUOTIENT = re.compile(r"[\d)]/[-\d(]")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?\*10\^\(?-?\d+\)?")
_SIMPLE_FRACTION = re.compile(r"-?(\d+)/(\d+)")
_ANY_OPERATOR = re.compile(r".[-+*/^!]|\\(sqrt|binom|log|ln|sin|cos|tan)")


def is_unfinished(result: list[Any], truth: list[Any], question: str) -> bool:
    """`result` and `truth` come from math-verify's `parse`. Each begins with an expression, and ends with its text."""
    from sympy import srepr

    sides = _spelling(str(result[-1])).split("=")
    last = sides[-1]
    if last == _spelling(str(truth[-1])):
        return False
    if getattr(truth[0], "is_Number", False):
        with_numbers = [side for side in sides if re.search(r"\d", side)]
        if with_numbers and all(_is_arithmetic(side, truth[0]) for side in with_numbers):
            return True

    # A fraction, a power, a root or a formula may be a result, unless it is the one that the question asks about.
    if fraction := _SIMPLE_FRACTION.fullmatch(last):
        could_be_simpler = math.gcd(*map(int, fraction.groups())) > 1
    else:
        could_be_simpler = bool(_ANY_OPERATOR.search(last)) and srepr(result[0]) != srepr(truth[0])
    return could_be_simpler and last in _spelling(question)


def _spelling(text: str) -> str:
    """Write LaTeX and plain text alike."""
    text = _FRACTION.sub(r"\1/\2", text.replace("\u2212", "-"))
    return _OVER.sub("/", _TIMES.sub("*", _LAYOUT.sub("", text)))


def _is_arithmetic(text: str, truth: Any) -> bool:
    if _SCIENTIFIC.fullmatch(text):
        return False
    return bool(_OPERATION.search(text) or (_QUOTIENT.search(text) and truth % 1 == 0))
