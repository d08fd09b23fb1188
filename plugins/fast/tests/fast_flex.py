"""A plugin with Core's flex dispatcher and its real DeepEP and HybridEP managers, over plain collectives.

Only the two libraries' own dispatch and combine calls are stood in for.
"""

import copy
from functools import partial

from core_hooks import Dispatcher, hookimpl


def gathered(group, *tensors):
    from megaplug_cpu.engine.collectives import all_gather

    return [all_gather(each, group) for each in tensors]


def combined(x, rows, total, group):
    from megaplug_cpu.engine.collectives import reduce_scatter

    return reduce_scatter(x.new_zeros(total, x.size(1)).index_add(0, rows, x), group)


def deep_dispatch(x, experts, weights, count, group, **unused):
    """Each token that has an expert here arrives once, with -1 for its other experts."""
    x, experts, weights = gathered(group, x, experts, weights)
    local = count // group.size()
    experts = experts - group.rank() * local
    here = (experts >= 0) & (experts < local)
    rows = here.any(1).nonzero()[:, 0]
    counts = experts[here].bincount(minlength=local)
    return x[rows], experts.where(here, -1)[rows], (weights * here)[rows], counts, (rows, len(x))


def hybrid_dispatch(x, routing_map, probs, group, num_local_experts, **unused):
    """A copy arrives for each expert, already sorted."""
    x, chosen, probs = gathered(group, x, routing_map, probs)
    chosen, probs = (each.chunk(group.size(), dim=1)[group.rank()] for each in (chosen, probs))
    experts, rows = chosen.t().nonzero().unbind(1)
    return x[rows], probs[rows, experts], None, chosen.sum(0), (rows, len(x), group)


def flex(backend, count, indices, config, pg_collection):
    from megatron.core.transformer.moe import token_dispatcher as core

    core.fused_dispatch, core.set_deepep_num_sms = deep_dispatch, lambda count: None
    core.fused_combine = lambda x, group, handle, **unused: (combined(x, *handle, group), None)
    core.hybrid_ep_dispatch = hybrid_dispatch
    core.hybrid_ep_combine = lambda x, handle, **unused: combined(x, *handle)
    config = copy.copy(config)
    config.moe_flex_dispatcher_backend = backend
    return core.MoEFlexTokenDispatcher(count, indices, config=config, pg_collection=pg_collection)


@hookimpl
def megaplug_dispatchers():
    for backend in ("deepep", "hybridep"):
        yield Dispatcher(name=f"plain_{backend}", factory=partial(flex, backend))
