"""Give `speedups=auto` the speedups that have a `condition`, where the estimates say that they pay and fit."""

from typing import NamedTuple

from core_hooks.api.errors import MegaplugError
from core_hooks.api.problems import Problems
from core_hooks.api.records import Speedup
from core_hooks.config.components import Backends
from core_hooks.config.offload import OFFLOAD_SLOT
from core_hooks.config.speedups import choose_speedups
from core_hooks.estimate.components import estimate_speed
from core_hooks.estimate.speed.estimate import Assumptions
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.memory import job_of
from core_hooks.plan.plan import Plan
from core_hooks.registry.discovery import BUILTIN

_LEAST_GAIN = 1.1

_MEMORY_SHARE = 0.9
"""Nobody asked for these speedups, so they leave room for what the estimate does not count."""


class Offer(NamedTuple):
    """Conditional speedups that would make a job faster."""

    names: list[str]
    plan: Plan
    """This is the plan with them, and with its memory."""

    @property
    def memory_gib(self) -> float:
        assert self.plan.memory
        return self.plan.memory["total"]

    @property
    def fits(self) -> bool:
        return self.memory_gib <= (self.plan.machine.hardware.memory_gib or 0) * _MEMORY_SHARE


def conditional_speedups(plan: Plan) -> Backends:
    """Return those that `auto` could add to a resolved plan, whether or not they pay."""
    components = plan.components
    backends = components.backends
    offloads = OFFLOAD_SLOT in backends or plan.config.optimizer.optimizer_cpu_offload
    # These jobs have no memory to spare. An inference engine, for one, reuses that of the activations.
    if plan.request.share_gpus or components.generator or offloads:
        return {}
    # A plugin's callback may change the model at any step, which a recording of its kernels would not follow.
    if any(choice.entry.plugin.name != BUILTIN for choice in components.callbacks.values()):
        return {}
    request = plan.request.changed(takes_conditional_speedups=True)
    chosen, _ = choose_speedups(
        request, plan.config, plan.machine, components.provider, backends, Problems(), strict=False
    )
    return {
        slot: choice
        for slot, choice in chosen.items()
        if slot not in backends and isinstance(choice.record, Speedup) and choice.record.condition
    }


def paying_speedups(plan: Plan) -> Offer | None:
    """Return the conditional speedups if they make the job enough faster. They may still not fit."""
    backends = plan.components.backends
    added = conditional_speedups(plan)
    if not added or _speed(plan, {**backends, **added}) <= _LEAST_GAIN * _speed(plan, backends):
        return None
    request = plan.request.changed(takes_conditional_speedups=True, ignore_memory=True)
    try:
        candidate = plan_without_data(request, plan.machine, ranks=plan.world_size)
    except MegaplugError:
        # They need a setting that the user has overridden.
        return None
    if candidate.problems or not candidate.memory:
        return None
    return Offer([choice.record.name for choice in added.values()], candidate)


def _speed(plan: Plan, backends: Backends) -> float:
    """Return 0 for a job that cannot be estimated."""
    job = job_of(plan, backends)
    return estimate_speed(job, plan.machine, backends, Assumptions()) if job else 0
