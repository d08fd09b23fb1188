"""Prepare a result for math-verify, which finds LaTeX only between delimiters and takes 1e-5 for e minus 5."""

import re
from decimal import Decimal

_DELIMITER = re.compile(r"(?<!\\)\$|\\boxed|\\fbox|\\\(|\\\[")
_EXPONENT_FORM = re.compile(r"(?<![\w.])\d+(\.\d+)?[eE][-+]?\d{1,3}(?!\w|\.\d)")
_PLAIN_NUMBER = re.compile(r"[£€¥₹]?[-+]?\d+([ ,]\d{3})*(\.\d+)?!?")
_WORD = re.compile(
    r"""(?<!\S)(?:
        (?![^\s\\{}]*[\\{}]) (?!\S*\b(?:sqrt|sin|cos|tan|log|exp)\b) \S*[^\W\d_]{3}\S*  # Three letters, outside LaTeX.
        | (?<![-+*/=^]\ ) [^\W\d_]{2}[.,:!]? (?!\S|\ [-+*/=^]\ )  # Two letters, unless they are a term, as in xy + 1.
        | [^\W\d_]+['\u2019][^\W\d_]+  # A contraction.
        | [^\W\d_]:  # A label, as in A: 42.
    )|\n""",
    re.VERBOSE,
)
_MORE_THAN_NUMBERS = re.compile(r"\\[a-zA-Z]|π|\^\{|(?<![a-z])[nxyz] ?[-+^]|[-+] ?\d*[nxyz]+\b|^[(\[].*, .*[)\]]$")
"""This tells a formula in prose from a number with a unit, as in 42 m^2."""


def truth_for_parser(truth: str) -> str:
    """A ground truth without delimiters is all one formula."""
    truth = _respell(truth)
    return truth if _DELIMITER.search(truth) else f"${truth}$"


def answer_for_parser(answer: str) -> str:
    """Delimit a bare formula, of which math-verify would read one number. It finds a number in prose by itself."""
    answer = _respell(answer)
    if _DELIMITER.search(answer):
        return answer
    stretches = [each.strip().removesuffix(".").strip("*`,: ") for each in _WORD.split(answer)]
    if len(stretches) == 1:
        return stretches[0] if _PLAIN_NUMBER.fullmatch(stretches[0]) else f"${stretches[0]}$"
    last = next((each for each in reversed(stretches) if re.search(r"[\d\\π]", each)), "")
    last = last.rpartition("=")[2]
    return f"${last}$" if _MORE_THAN_NUMBERS.search(last) else answer


def _respell(text: str) -> str:
    text = _EXPONENT_FORM.sub(lambda match: f"{Decimal(match[0]):f}", text.replace("\u2212", "-"))
    return re.sub(r"√\s*(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text)
