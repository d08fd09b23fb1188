"""Choose the token budget where the recipe cannot have done so.

A generic recipe does not know its model. Another was tuned in BF16, and FP8's shorter GEMMs need more rows at once.
"""

from typing import NamedTuple

from core_hooks.config.offload import OFFLOAD_SLOT
from core_hooks.estimate.components import uses_token_budget
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.plan import Plan
from core_hooks.search.choices import TOKEN_BUDGET

_BUDGETS = (16384, 8192, 4096, 2048, 1024)
"""The largest is enough for an MoE model's kernels to outlast their launches."""

_MEMORY_SHARE = 0.85
"""Nobody asked for the larger micro-batch, so it leaves ample room for what the estimate does not count."""


class RaisedBudget(NamedTuple):
    override: str
    plan: Plan
    """This is the plan with that override, and with its memory."""


def raised_budget(plan: Plan, memory_gib: float) -> RaisedBudget | None:
    """Return the largest token budget that fits easily, if the plan leaves it open and a speedup would use it.

    `memory_gib` is what the plan takes with one row at a time.
    """
    request = plan.request
    model = plan.config.model
    limit_gib = (plan.machine.hardware.memory_gib or 0) * _MEMORY_SHARE
    has_budget = model.max_seqlen_per_dp_cp_rank or TOKEN_BUDGET in request.given
    is_open = not has_budget and (request.recipe.record.generic or model.fp8)
    if not is_open or request.share_gpus or OFFLOAD_SLOT in plan.components.backends or memory_gib >= limit_gib:
        return None
    for budget in _BUDGETS:
        if budget * model.context_parallel_size < 2 * model.seq_length:
            break
        override = f"max_tokens_per_gpu={budget}"
        candidate = plan_without_data(request.with_overrides([override]), plan.machine, ranks=plan.world_size)
        if candidate.problems or not candidate.memory:
            break
        if not uses_token_budget(candidate.machine, candidate.config, candidate.components.backends):
            break
        if candidate.memory["total"] <= limit_gib:
            return RaisedBudget(override, candidate)
    return None
