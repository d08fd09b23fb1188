"""Hand out the samples of Core's packing scheduler with a few copies for each column. Core makes two for each sample.

The GPU is idle meanwhile, since the step has not begun.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Seam
from megaplug_fast.ops import collectives

_REASON = "handing out the packing scheduler's samples in bulk"
_REROUTE = Seam("megatron.core.datasets.data_schedule:reroute_samples_to_dcp_ranks", _REASON)
_COLUMNS = Seam("megatron.core.datasets.data_schedule_utils:_REROUTE_KEY_ORDER", _REASON)
_SCALAR_COLUMNS = Seam("megatron.core.datasets.data_schedule_utils:_REROUTE_SCALAR_KEYS", _REASON)

type Sample = dict[str, Tensor]


@cache
def install() -> None:
    _REROUTE.replace(partial(_reroute, _REROUTE.get()))


def _reroute(
    core: Callable[..., dict[int, Sample]], samples: Sequence[Sample], own_ids: Tensor,
    ids_and_lengths: Sequence[tuple[int, int]], schedule: Sequence[Sequence[Sequence[int]]], offsets: Tensor,
    dp_group: ProcessGroup, dp_cp_group: ProcessGroup, **options: Any,
) -> dict[int, Sample]:  # fmt: skip
    """Return this rank's samples by their ids. `schedule` lists the ids for each micro-batch and each DP and CP rank.

    DP rank r has read the samples from `offsets[r]` on. This function makes the same collectives as Core's. So one rank
    may call Core's while the others call this one.
    """
    if not samples or samples[0].keys() - _COLUMNS.get():
        return core(samples, own_ids, ids_and_lengths, schedule, offsets, dp_group, dp_cp_group, **options)
    lengths = [length for _, length in sorted(ids_and_lengths)]
    ranges = list(pairwise(offsets.tolist()))
    rerouted: dict[int, Sample] = {index: {} for ranks in schedule for index in ranks[dp_cp_group.rank()]}
    for column in filter(samples[0].__contains__, _COLUMNS.get()):
        values = torch.cat([sample[column].reshape(-1) for sample in samples])
        sizes = lengths
        if column in _SCALAR_COLUMNS.get():
            values = values.long()
            sizes = [1] * len(lengths)
        by_id = _gather(values.to(own_ids.device), [sizes[start:end] for start, end in ranges], dp_group)
        for index, sample in rerouted.items():
            sample[column] = by_id[index]
    return rerouted


def _gather(values: Tensor, sizes_by_rank: Sequence[list[int]], group: ProcessGroup) -> list[Tensor]:
    """Return a view of each sample's values, for the samples of all ranks."""
    totals = [sum(sizes) for sizes in sizes_by_rank]
    assert len(values) == totals[group.rank()], "The samples' columns differ in length."
    rows = torch.nn.functional.pad(values, (0, max(totals) - len(values)))
    if group.size() > 1:
        rows = collectives.all_gather(rows, group)()
    by_rank = zip(rows.view(group.size(), -1), totals, sizes_by_rank, strict=True)
    return [piece for row, total, sizes in by_rank for piece in row[:total].split(sizes)]
