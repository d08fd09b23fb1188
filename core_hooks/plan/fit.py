"""Whether a run fits its GPUs."""

from typing import Any

from core_hooks.api.footprint import Footprint, checked
from core_hooks.api.machine import Machine
from core_hooks.api.types import Config
from core_hooks.check.memory.estimate import estimate_memory, ways_to_save_memory
from core_hooks.config.components import Components
from core_hooks.plan.findings import Findings
from core_hooks.request.request import Request
from core_hooks.runs.checkpoints import saved_step

_TIGHT_FIT = 0.95
"""Above this share of a GPU, what the estimate leaves out may not fit."""

_RESUME_MARGIN = 1.15
"""A run that has saved a step has fitted once, so its estimate may be this much too high."""


def has_trained(request: Request, config: Config) -> bool:
    return bool(request.out and saved_step(config.checkpoint.save))


def check_memory(
    request: Request, machine: Machine, config: Config, components: Components, ranks: int, found: Findings
) -> dict[str, Any] | None:
    """For a resolved config. Return the estimate, if there is one."""
    if not (capacity := machine.hardware.memory_gib):
        return None

    def with_components(footprint: Footprint) -> Footprint:
        for choice in components.backends.values():
            if choice.record.memory:
                footprint = checked(choice.record.memory(machine, config, footprint), choice.record.name)
        return footprint

    if (memory := estimate_memory(config, ranks, with_components, components.provider)) is None:
        found.warnings.append("The memory of this kind of model cannot be estimated.")
        return None
    if memory["vocabulary"] is None:
        found.warnings.append("The vocabulary is unknown, so the memory estimate lacks embeddings and logits.")
    total = memory["total"]
    needs, remedy = f"Each GPU needs about {total:.1f} GiB, and has {capacity:.1f}.", ways_to_save_memory(config)
    if total > capacity * (_RESUME_MARGIN if has_trained(request, config) else 1) and not request.ignore_memory:
        found.problems.append(f"{needs} {remedy} --ignore-memory tries anyway.")
    elif total > capacity * _TIGHT_FIT:
        found.warnings.append(f"{needs} With the CUDA context and buffers, it may run out. {remedy}")
    return memory
