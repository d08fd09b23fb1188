"""The functions behind the commands. All of `__all__` is public. None imports Megatron into the caller,
except `run` in a process that is itself a rank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware
from core_hooks.api.secrets import hide_secrets
from core_hooks.cli.completion import completion
from core_hooks.config.tree import flatten
from core_hooks.contracts import split_differences
from core_hooks.export.export import export
from core_hooks.launch.launcher import ask_worker, launch
from core_hooks.launch.sbatch import Slurm, write_script
from core_hooks.plan import Plan
from core_hooks.registry.listing import list_entries
from core_hooks.report.page import report
from core_hooks.runs.lost_plugins import naming_lost_plugins
from core_hooks.scaffold.new import new
from core_hooks.stack.doctor import doctor
from core_hooks.stack.install import setup

__all__ = [
    "Options",
    "Slurm",
    "check",
    "completion",
    "diff",
    "doctor",
    "export",
    "list_entries",
    "new",
    "rehearse",
    "report",
    "run",
    "sbatch",
    "setup",
    "show",
]


class Options(TypedDict, total=False):
    """The keyword arguments of every verb that takes a recipe, as the flags of the same names."""

    config: str | Path | None
    nproc: int | None
    disable: Sequence[str]
    plugins: Sequence[str | Path]


def show(recipe: str, overrides: Sequence[str] = (), **options: Unpack[Options]) -> dict[str, Any]:
    """The recipe's components and final config, as on its own hardware."""
    return ask_worker(Plan.create(recipe, overrides, **options), "show")


def diff(a: str, b: str, overrides: Sequence[str] = (), **options: Unpack[Options]) -> dict[str, Any]:
    """The fields in which two recipes differ, by class. The overrides apply to both."""
    first, second = (Plan.create(recipe, overrides, **options) for recipe in (a, b))
    shown = ask_worker(first, "diff", other=second.to_json())
    differences: dict[str, Any] = {
        str(kind): items for kind, items in split_differences(*(flatten(each["config"]) for each in shown)).items()
    }
    names = [{slot: choice["name"] for slot, choice in each["components"].items()} for each in shown]
    for slot in names[0] | names[1]:
        if (pair := [each.get(slot) for each in names])[0] != pair[1]:
            kind = "convergence" if slot in ("model", "dataset") else "execution"
            differences[kind].append({"field": slot, "a": pair[0], "b": pair[1]})
    for item in differences["convergence"]:
        reasons = (plan.recipe.record.differences.get(item["field"]) for plan in (first, second))
        item["reason"] = " / ".join(dict.fromkeys(filter(None, reasons))) or None
    return {"a": a, "b": b, "notices": [*shown[0]["notices"], *shown[1]["notices"]], **differences}


def check(
    recipe: str, overrides: Sequence[str] = (), *, on: str | None = None, **options: Unpack[Options]
) -> dict[str, Any]:
    """Whether it will run here, or `on` hardware such as "h100:8". The result's `problems` lists them all."""
    if on is not None:
        Hardware.parse(on)
    return ask_worker(Plan.create(recipe, overrides, **options), "check", on=on)


def rehearse(recipe: str, overrides: Sequence[str] = (), **options: Unpack[Options]) -> dict[str, Any]:
    """Train a toy of the model on CPU ranks in the real layout. The result's `ok` says if it matched one process."""
    return ask_worker(Plan.create(recipe, overrides, **options), "rehearse")


def run(
    recipe: str,
    overrides: Sequence[str] = (),
    *,
    out: str | Path,
    ignore_memory: bool = False,
    allow_changes: bool = False,
    share_gpus: bool = False,
    **options: Unpack[Options],
) -> None:
    """Train into the folder `out`, or resume the run that is there.

    A run that Ctrl-C or SIGTERM stops saves first, and then raises `KeyboardInterrupt` or `SystemExit`.
    """
    with naming_lost_plugins(out, options.get("disable", ()), options.get("plugins", ())):
        plan = Plan.create(recipe, overrides, out=out, ignore_memory=ignore_memory, **options)
        launch(replace(plan, allow_changes=allow_changes, share_gpus=share_gpus))


def sbatch(
    recipe: str,
    overrides: Sequence[str] = (),
    *,
    out: str | Path,
    slurm: Slurm | None = None,
    ignore_memory: bool = False,
    allow_changes: bool = False,
    **options: Unpack[Options],
) -> str:
    """The Slurm batch script that does `run` from the present directory. Nothing is submitted."""
    plan = Plan.create(recipe, overrides, out=out, **options)
    if plan.nproc:
        raise MegaplugError("Slurm starts the ranks, so --nproc would not hold. Use --nodes and --gpus-per-node.")
    if secret := next(
        (shown for word, shown in zip(overrides, hide_secrets(overrides), strict=True) if shown != word), ""
    ):
        raise MegaplugError(
            f"{secret} would put a secret into the script, which Slurm stores. Export it as a variable in the shell "
            "that runs sbatch, or move it to a YAML file and give that as --config."
        )
    words = [*overrides, *["--ignore-memory"] * ignore_memory, *["--allow-changes"] * allow_changes]
    words += [f"--config={file}" for file in filter(None, [options.get("config")])]
    words += [f"--plugin={file}" for file in plan.plugin_files] + [f"--disable={name}" for name in plan.disable]
    return write_script(plan, words, slurm or Slurm())
