"""The machine that a plan is for, and how Bridge is imported for it."""

import contextlib
from dataclasses import replace

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import Platform
from core_hooks.config.components import device_platform
from core_hooks.request.request import Request
from core_hooks.stack.probe import this_machine
from core_hooks.stack.requirements import stack_problems


def own_machine(request: Request) -> Machine:
    """The recipe's hardware, unless the user names a platform of the other kind."""
    hardware = request.hardware
    if (name := request.selected("platform")) not in (None, "auto"):
        wants_gpu = request.catalog.find(Platform, str(name), "platform").record.device == "cuda"
        if wants_gpu != hardware.is_gpu:
            hardware = Hardware.parse("h100" if wants_gpu else "cpu")
    return Machine.described(hardware)


def without_gpus(machine: Machine) -> Machine:
    return replace(machine, hardware=Hardware("cpu"))


def seen_as(machine: Machine) -> contextlib.AbstractContextManager[None]:
    """While it holds, Bridge takes a described machine for this one."""
    return upstream.as_on(machine.hardware) if machine.is_described else contextlib.nullcontext()


def import_bridge(request: Request, machine: Machine, platform: Platform) -> list[str]:
    """Return what is wrong with the versions of the stack."""
    versions = [] if machine.is_described else list(stack_problems(machine))
    try:
        upstream.import_after((_importer(request, platform) if machine.is_described else platform).activate)
    except MegaplugError as error:
        raise MegaplugError("\n".join([*versions, str(error)])) from None
    return versions


def _importer(request: Request, platform: Platform) -> Platform:
    """The platform through which to import Bridge. The CPU's works on any machine, and alike on all."""
    if platform.device == "cpu":
        return platform
    try:
        return device_platform(request.catalog, "cpu")
    except MegaplugError as error:
        if this_machine().has("transformer-engine"):
            return platform
        raise MegaplugError(f"Importing Bridge takes Transformer Engine or a CPU platform plugin. {error}") from None
