"""Share the work of generating among a run's ranks. Each has an engine with the whole model, whatever the layout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import torch

from core_hooks import AllRanksError, Engine, MegaplugError, Run, RunParts, Workload


def start_engine(parts: RunParts, run: Run, folder: str, workload: Workload) -> Engine:
    """`workload` counts the prompts of all ranks."""
    assert parts.generator
    own_prompts = math.ceil(workload.prompts / torch.distributed.get_world_size())
    own = replace(workload, prompts=own_prompts, room_gib=run.engine_room_gib)
    return parts.generator.build(folder, str(next(run.model[0].parameters()).device), own)


def on_all_ranks[T](count: int, work: Callable[[range], Sequence[T]]) -> list[T]:
    """Have each rank do its part of `count` items, and return all the results in order on every rank.

    If `work` fails on any rank, all ranks raise that error, so that the run can still save.
    """
    rank = torch.distributed.get_rank()
    size = torch.distributed.get_world_size()
    results: Sequence[T] = ()
    error = None
    try:
        results = work(range(count * rank // size, count * (rank + 1) // size))
    except MegaplugError as own_error:
        error = own_error
    by_rank = [(results, str(error) if error else None)] * size
    if size > 1:
        torch.distributed.all_gather_object(by_rank, by_rank[rank])
    if messages := [message for _, message in by_rank if message is not None]:
        raise AllRanksError(messages[0]) from error
    return list(chain.from_iterable(each for each, _ in by_rank))
