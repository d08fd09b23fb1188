"""The work of `show`, `diff` and `check`, in a worker process."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import Platform
from core_hooks.api.secrets import hide_secrets, without_secrets
from core_hooks.config.components import choose_platform
from core_hooks.config.tree import plain
from core_hooks.plan import Plan
from core_hooks.stack.doctor import stack_problems
from core_hooks.stack.probe import this_machine
from core_hooks.training.loggers import logger_problems

if TYPE_CHECKING:
    from core_hooks.config.examine import Examination


def describe_recipe(plan: Plan) -> dict[str, Any]:
    """The final config as on the recipe's own hardware, whatever this machine lacks."""
    examination = examine_on(plan, own_hardware(plan), plan.nproc)
    examination.problems.raise_if_any()
    return {**_heading(examination), "config": without_secrets(plain(examination.config))}


def check_recipe(plan: Plan, on: str | None) -> dict[str, Any]:
    if on is None:
        examination = examine_here(plan, plan.nproc, download=False)
        examination.problems += logger_problems(examination.config.logger)
    else:
        hardware = Hardware.parse(on)
        examination = examine_on(plan, hardware, plan.nproc or (hardware.count if ":" in on else None))
        examination.check_checkpoints()
        examination.warnings.append(f"The packages on {on} are taken to be complete and current; check there too.")
    examination.check_data()
    examination.check_memory()
    return {
        **_heading(examination),
        "ok": not examination.problems,
        "problems": examination.problems,
        "warnings": examination.warnings,
        "data": hide_secrets(examination.data.report),
        "memory": examination.memory and {**examination.memory, "available": examination.machine.hardware.memory_gib},
    }


def own_hardware(plan: Plan) -> Hardware:
    """The recipe's, unless the user names a platform of the other kind."""
    hardware = Hardware.parse(plan.recipe.record.hardware)
    if (name := plan.selected("platform")) is None or name == "auto":
        return hardware
    wants_gpu = plan.catalog.find(Platform, name, "platform").record.device == "cuda"
    return hardware if wants_gpu == hardware.is_gpu else Hardware.parse("h100" if wants_gpu else "cpu")


def examine_on(plan: Plan, hardware: Hardware, ranks: int | None) -> "Examination":
    machine = Machine.described(hardware)
    platform = choose_platform(plan, machine)
    _importer(plan, platform.record).activate()
    upstream.check()
    from core_hooks.config.examine import Examination

    examination = Examination(plan, machine, platform, described=True)
    examination.resolve(ranks)
    return examination


def examine_here(plan: Plan, ranks: int | None, *, download: bool, joined: bool = False) -> "Examination":
    """`joined` ranks were started by another launcher, perhaps on several machines."""
    machine = this_machine()
    platform = choose_platform(plan, machine)
    if platform.record.device == "cpu":  # whatever else this machine has
        machine = replace(machine, hardware=Hardware("cpu"))
    versions = list(stack_problems(machine))
    try:
        platform.record.activate()
        upstream.check()
    except MegaplugError as error:
        raise MegaplugError("\n".join([*versions, str(error)])) from None
    from core_hooks.config.examine import Examination

    examination = Examination(plan, machine, platform, described=False, download=download, warnings=versions)
    examination.resolve(ranks)
    if machine.hardware.is_gpu and examination.ranks > machine.hardware.count and not (joined or plan.share_gpus):
        examination.problems.append(
            f"This run needs {examination.ranks} GPUs, and this machine has {machine.hardware.count}. "
            "Use a smaller layout, or start it on several nodes with torchrun or srun."
        )
    return examination


def _heading(examination: "Examination") -> dict[str, Any]:
    return {
        **examination.plan.identity(),
        "hardware": f"{examination.machine.hardware.name}:{examination.ranks}",
        "notices": [*examination.plan.all_notices(), *examination.draft.notices],
        "components": examination.draft.components,
    }


def _importer(plan: Plan, platform: Platform) -> Platform:
    """The platform through which to import Bridge. The CPU's works on any machine, and alike on all."""
    if platform.device == "cpu":
        return platform
    try:
        return plan.catalog.find(Platform, "cpu", "platform").record
    except MegaplugError as error:
        if this_machine().has("transformer-engine"):
            return platform
        raise MegaplugError(f"Importing Bridge takes Transformer Engine or a CPU platform plugin. {error}") from None
