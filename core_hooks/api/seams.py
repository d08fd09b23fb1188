"""Declare the upstream internals that a distribution relies on, and check that they still exist."""

import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from core_hooks.api.errors import MegaplugError, one_line


class Seam(NamedTuple):
    """An upstream name, as `"package.module:Class.attribute"`, and why it is touched."""

    target: str
    reason: str


def require_seams(owner: str, seams: Iterable[Seam]) -> None:
    """Raise one error that lists every target which the installed packages lack."""
    missing = []
    for seam in seams:
        try:
            pkgutil.resolve_name(seam.target)
        except (ImportError, AttributeError) as error:
            missing.append(f"  {seam.target}, needed for {seam.reason} ({one_line(error)})")
    if missing:
        raise MegaplugError(
            f"{owner} relies on names that the installed Megatron stack lacks:\n"
            + "\n".join(missing)
            + f"\nRun `megaplug doctor` to compare it with the tested versions, or upgrade {owner}."
        )
