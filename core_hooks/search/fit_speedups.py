"""Fit the speedups to the GPUs' memory: scale back those that only the recipe asked for, or give them spare room."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TextIO

from core_hooks.api.machine import Machine
from core_hooks.estimate.components import uses_token_budget
from core_hooks.plan.build import complete_run_plan, plan_without_data
from core_hooks.plan.memory import estimate_plan_memory, safe_gib
from core_hooks.plan.plan import Plan
from core_hooks.plan.selection import Selection, select_components
from core_hooks.plan.settle import settle_config
from core_hooks.request.request import Request
from core_hooks.search.choices import TOKEN_BUDGET
from core_hooks.search.conditional_speedups import conditional_speedups, paying_speedups
from core_hooks.search.nearest import with_nearest_layout
from core_hooks.search.token_budget import raised_budget

_MEGATRON_GRAPHS = "model.cuda_graph_impl"


def plan_fitted_run(request: Request, machine: Machine, *, ranks: int | None, terminal: TextIO | None = None) -> Plan:
    """Like `plan_run`, but fit the speedups. If the job still does not fit, its problem names a layout that would."""
    selection = select_components(request, machine, download=True, terminal=terminal)
    plan = settle_with_fitted_speedups(selection, ranks=ranks, terminal=terminal)
    plan = complete_run_plan(plan, terminal=terminal)
    return with_nearest_layout(plan)


def settle_with_fitted_speedups(selection: Selection, *, ranks: int | None, terminal: TextIO | None = None) -> Plan:
    """Settle the config, and settle it again each time that the speedups change its request."""
    plan = settle_config(selection, ranks=ranks, terminal=terminal)
    for fit in (_request_without_megatron_graphs, _request_with_fitted_budget, _request_with_conditional_speedups):
        if request := fit(plan):
            fitted = settle_config(replace(selection, request=request), ranks=ranks, terminal=terminal)
            # Resolving the first config has put its variables into the environment, and Bridge does not overwrite them.
            plan = replace(fitted, late_variables=plan.late_variables)
    return plan


def _request_without_megatron_graphs(plan: Plan) -> Request | None:
    """A recipe's own CUDA graphs rule out the fused layers. They give way if the user asks for `auto`.

    That needs a speedup with other graphs, so that the job is not left to wait for the CPU.
    """
    given = plan.request.given
    if not plan.is_resolved or plan.config.model.cuda_graph_impl == "none" or "speedups" not in given:
        return None
    if _MEGATRON_GRAPHS in given:
        return None
    override = f"{_MEGATRON_GRAPHS}=none"
    candidate = plan_without_data(plan.request.with_overrides([override]), plan.machine, ranks=plan.world_size)
    if candidate.problems or not conditional_speedups(candidate):
        return None
    notice = (
        f"Running with {override}: the recipe's CUDA graphs would rule out the fused layers. "
        f"{_MEGATRON_GRAPHS}={plan.config.model.cuda_graph_impl} keeps them."
    )
    return _with_override(plan, override, notice)


def _request_with_fitted_budget(plan: Plan) -> Request | None:
    return request_with_fitted_speedups(plan) or _request_with_raised_budget(plan)


def _request_with_conditional_speedups(plan: Plan) -> Request | None:
    capacity = plan.machine.hardware.memory_gib
    offer = paying_speedups(plan) if plan.is_resolved and capacity else None
    if offer is None:
        return None
    if offer.fits:
        return plan.request.changed(takes_conditional_speedups=True)
    notice = (
        f"Running without {', '.join(offer.names)}: the job would be faster, but take {offer.memory_gib:.1f} of the "
        f"GPU's {capacity:.1f} GiB. To try that, give 'speedups=[auto,{','.join(offer.names)}]'."
    )
    return plan.request.changed(notices=[*plan.request.notices, notice])


def request_with_fitted_speedups(plan: Plan) -> Request | None:
    """Add an override that saves memory, and a notice of it, to the request of a plan whose config is settled.

    Return None if the plan fits safely as it is, or if no such override helps.
    """
    capacity = plan.machine.hardware.memory_gib
    if not (plan.is_resolved and capacity):
        return None
    memory = estimate_plan_memory(plan)
    if memory is None or memory["total"] <= safe_gib(capacity):
        return None
    total = memory["total"]
    override = _choose_override(plan, capacity, fits_barely=total <= capacity)
    if override is None:
        return None

    advice = "Give speedups=auto to keep them as they are." if total <= capacity else "More recompute may make room."
    notice = (
        f"Running with {override}: the recipe's speedups would take {total:.1f} of the GPU's {capacity:.1f} GiB. "
        f"{advice}"
    )
    return _with_override(plan, override, notice)


def _request_with_raised_budget(plan: Plan) -> Request | None:
    if not (plan.is_resolved and plan.machine.hardware.memory_gib) or plan.request.ignore_memory:
        return None
    memory = estimate_plan_memory(plan)
    raised = raised_budget(plan, memory["total"]) if memory else None
    if raised is None:
        return None
    one_row = math.ceil(plan.config.model.seq_length / plan.config.model.context_parallel_size)
    notice = (
        f"Running with {raised.override}: the GPU has room for several rows at once, which is faster. "
        f"max_tokens_per_gpu={one_row} takes less memory."
    )
    return _with_override(plan, raised.override, notice)


def _with_override(plan: Plan, override: str, notice: str) -> Request:
    # `with_overrides` turns the memory check off for sizing, but this request is going to run.
    request = plan.request.with_overrides([override])
    return request.changed(ignore_memory=plan.request.ignore_memory, notices=[*plan.request.notices, notice])


def _choose_override(plan: Plan, capacity: float, *, fits_barely: bool) -> str | None:
    """Return the first override that fits safely. If the plan does not fit at all, accept one that barely does."""
    fallback = None
    for override in _candidate_overrides(plan):
        candidate = plan_without_data(plan.request.with_overrides([override]), plan.machine, ranks=plan.world_size)
        if candidate.problems or not candidate.memory:
            continue
        if candidate.memory["total"] <= safe_gib(capacity):
            return override
        if candidate.memory["total"] <= capacity and not fits_barely and fallback is None:
            fallback = override
    return fallback


def _candidate_overrides(plan: Plan) -> Iterator[str]:
    """Yield the overrides that save memory, beginning with those that cost the least speed."""
    model = plan.config.model
    backends = plan.components.backends
    has_speedups = any(slot.startswith("speedup.") for slot in backends)
    is_user_choice = plan.request.given & {"speedups", TOKEN_BUDGET} or plan.request.ignore_memory
    if is_user_choice or not has_speedups:
        return
    if uses_token_budget(plan.machine, plan.config, backends) and not model.sequence_packing_scheduler:
        budget = model.max_seqlen_per_dp_cp_rank // 2
        while budget * model.context_parallel_size >= model.seq_length:
            yield f"max_tokens_per_gpu={budget}"
            budget //= 2
    yield "speedups=none"
