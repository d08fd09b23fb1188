"""The functions behind the commands. All of `__all__` is public. None imports Megatron into the caller,
except `run` in a process that is itself a rank."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from core_hooks.launch.launcher import ask_worker, launch
from core_hooks.plan import Plan
from core_hooks.registry.listing import list_entries
from core_hooks.stack.doctor import doctor
from core_hooks.stack.install import setup

__all__ = ["doctor", "list_entries", "run", "setup", "show"]


def show(
    recipe: str,
    overrides: Sequence[str] = (),
    *,
    config: str | Path | None = None,
    nproc: int | None = None,
    disable: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """The recipe's components and final config, as on its own hardware."""
    plan = Plan.create(recipe, overrides, config=config, disable=disable, plugins=plugins, nproc=nproc)
    return ask_worker(plan, "show")


def run(
    recipe: str,
    overrides: Sequence[str] = (),
    *,
    out: str | Path,
    config: str | Path | None = None,
    nproc: int | None = None,
    disable: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> None:
    """Train into the folder `out`, or resume the run that is there."""
    launch(Plan.create(recipe, overrides, config=config, disable=disable, plugins=plugins, out=out, nproc=nproc))
