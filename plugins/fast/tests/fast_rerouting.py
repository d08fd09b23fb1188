"""Each rank hands out the same samples with Core's function and with the plugin's."""

from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from megatron.core.datasets.data_schedule import reroute_samples_to_dcp_ranks

from megaplug_fast.step.rerouting import _reroute


def sample(index, length):
    tokens = 100 * index + torch.arange(length)
    scalars = {"original_seq_len": length - 1, "padded_seq_len": length}
    columns = {"tokens": tokens, "labels": -tokens, "loss_mask": tokens / 7}
    return columns | {name: torch.tensor([value], dtype=torch.int32) for name, value in scalars.items()}


def both_ways(lengths_by_rank, schedule):
    dist.init_process_group("gloo")
    offsets = [0, *accumulate(map(len, lengths_by_rank))]
    lengths = list(enumerate(length for own in lengths_by_rank for length in own))
    own = lengths[offsets[dist.get_rank()] : offsets[dist.get_rank() + 1]]
    ids = torch.tensor([index for index, _ in own], dtype=torch.int32)
    samples, world = [sample(*each) for each in own], dist.group.WORLD
    arguments = (samples, ids, lengths, schedule, torch.tensor(offsets), world, world)
    ways = (reroute_samples_to_dcp_ranks, partial(_reroute, reroute_samples_to_dcp_ranks))
    return [
        {index: {name: [str(x.dtype), x.tolist()] for name, x in columns.items()} for index, columns in found.items()}
        for found in (way(*arguments, sample_keys=set(sample(0, 1))) for way in ways)
    ]
