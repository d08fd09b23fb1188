"""Megatron's process groups: how many of them need a communicator, and what each has done."""

import contextlib
from functools import wraps
from typing import Any

from core_hooks.api.seams import Seam
from core_hooks.api.types import Chunk
from core_hooks.upstream.patching import arguments_by_name

_CREATE_GROUP = Seam("megatron.core.parallel_state:create_group", "one NCCL communicator for all groups of one rank")
_PROCESS_GROUPS = Seam("torch.distributed.distributed_c10d:_world", "naming a rank that is stuck")
_COLLECTIVE_COUNT = Seam("torch.distributed:ProcessGroup._get_sequence_number_for_group", "naming a rank that is stuck")


def sharing_groups_of_one() -> contextlib.AbstractContextManager[None]:
    """Make all of a rank's groups that hold no other rank one and the same.

    Core makes a group for each kind of parallelism, used or not. NCCL takes hundreds of MiB of the GPU's memory for
    each, even if it has one rank.
    """
    import torch.distributed as dist

    create = _CREATE_GROUP.get()
    groups: dict[tuple[int, str | None], Any] = {}

    @wraps(create)
    def create_or_share(*args: Any, **kwargs: Any) -> Any:
        arguments = arguments_by_name(create, args, kwargs)
        ranks, backend = arguments["ranks"], arguments["backend"]
        if ranks is None or len(ranks) > 1:
            return create(*args, **kwargs)
        # Every rank is asked for every group, so all ranks skip the same calls.
        if (key := (ranks[0], backend)) not in groups:
            groups[key] = create(*args, **kwargs)
        # A group gets its communicator only at its first collective, and the default group has one already.
        return dist.group.WORLD if dist.get_world_size() == 1 and backend is None else groups[key]

    return _CREATE_GROUP.replaced(create_or_share)


def step_process_groups(chunk: Chunk, optimizer: Any) -> list[Any]:
    """Return the process groups over which a training step reduces, in the same order on every rank.

    The first is None, which stands for the default group.
    """
    names = ["dp_cp", "dp", "mp", "pp", "embd"]
    if chunk.config.num_moe_experts:
        names += ["tp_dp_cp", "tp_cp", "expt_dp"]
    groups = [getattr(chunk.pg_collection, name) for name in names]
    groups += [part.get_grad_stats_parallel_group() for part in getattr(optimizer, "chained_optimizers", [optimizer])]
    # A rank that is not a member of a group has an integer in its place.
    return [None, *(group for group in groups if hasattr(group, "rank"))]


def collective_counts() -> dict[str, int]:
    """Return how many collectives this rank has started in each process group, by the group's name."""
    count_collectives = _COLLECTIVE_COUNT.get()
    counts: dict[str, int] = {}
    for group in list(_PROCESS_GROUPS.get().pg_map):
        # Some backends keep no count.
        with contextlib.suppress(RuntimeError):
            counts[group.group_name] = count_collectives(group)
    return counts
