"""What the verbs that take a recipe share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict


class Options(TypedDict, total=False):
    """The keyword arguments of every verb that takes a recipe, as the flags of the same names."""

    config: str | Path | None
    nproc: int | None
    disable: Sequence[str]
    plugins: Sequence[str | Path]
