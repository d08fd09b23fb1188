"""Judge what the server measured. Each comparison is written so that NaN fails it."""

import math
from collections.abc import Iterator
from typing import Any

LOSS = 5e-5
"""Absolute, for one token's loss of about 6. FP32 sums in another order differ by about 1e-6."""

GRADIENT = 1e-3
"""Relative to the norm of that parameter's gradient."""

_NEGLIGIBLE = 1e-4
"""A gradient this far below the largest one is mostly rounding."""


def measurements(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> Iterator[str]:
    for token, (a, b) in enumerate(zip(ours["losses"], theirs["losses"], strict=True)):
        if not abs(a - b) <= LOSS:
            yield f"{where}, the loss of token {token} is {a:.6f} and should be {b:.6f}"
            return
    floor = _NEGLIGIBLE * max(norm for norm, *_ in theirs["gradients"].values())
    for name, (norm, *expected) in reversed(theirs["gradients"].items()):  # backwards, so nearest the fault first
        error = math.dist(ours["gradients"].get(name, [math.nan] * (1 + len(expected)))[1:], expected)
        if not error <= GRADIENT * max(norm, floor):
            yield f"{where}, the gradient of {name} is off by {error / max(norm, floor):.1e} of its norm"
            return


def steps(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> Iterator[str]:
    for a, b in zip(ours, theirs, strict=True):
        for name, tolerance in [("loss", 1e-5), ("grad_norm", GRADIENT), ("supervised_tokens", 0)]:
            if a[name] is None or b[name] is None or not abs(a[name] - b[name]) <= tolerance * abs(b[name]):
                yield f"at step {a['step']}, {name} is {a[name]} and should be {b[name]}"
                return


def readings(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    if not first["splits"].get("training", {}).get("length"):
        yield "it has no training rows"
    if first["fingerprint"] != second["fingerprint"]:
        yield f"its fingerprint is {first['fingerprint']} in one process and {second['fingerprint']} in another"
    for split, one in first["splits"].items():
        other = second["splits"].get(split, {"length": None})
        if one["length"] != other["length"]:
            yield f"it has {one['length']} {split} rows in one process and {other['length']} in another"
        elif index := _first_difference(one["rows"], other["rows"]):
            yield (
                f"{split} row {index} is not deterministic: it differs in another process that reads in another "
                "order. Derive each row from the config and its index alone, with a generator of its own"
            )
        elif index := _first_difference(one["rows"], one["copied"]):
            yield f"{split} row {index} differs in a pickled copy"


def _first_difference(rows: dict[str, str], others: dict[str, str]) -> str | None:
    return next((index for index, digest in rows.items() if others[index] != digest), None)
