"""Make this process the first of several ranks, whose peers are its mirror images.

Whatever it would receive is its own data, at once. Shapes, kernels, host work and memory are therefore a real rank's,
while the network costs nothing and the numbers mean nothing.
Call it before importing Megatron, which binds collectives as it loads.
"""

import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def become_first_of(ranks: int) -> None:
    os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # nothing connects
    begin, subgroup = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda *_, **__: begin("fake", world_size=ranks, rank=0, store=FakeStore())
    dist.new_group = lambda ranks=None, *_, **__: subgroup(ranks, backend="fake")
    for name in ("all_gather_into_tensor", "all_to_all_single", "reduce_scatter_tensor"):
        setattr(dist, name, _reflect)
    dist.all_gather_object, dist.batch_isend_irecv = _reflect_object, _reflect_ring


def _reflect(received: torch.Tensor, sent: torch.Tensor, *_: Any, async_op: bool = False, **__: Any) -> Any:
    """Fill `received` with copies of `sent`, unless that is a part of it already, as in the optimizer."""
    if received.untyped_storage().data_ptr() != sent.untyped_storage().data_ptr():
        target, source = received.detach().view(-1), sent.detach().reshape(-1)
        source = source if len(source) else source.new_zeros(1)
        copies, rest = divmod(len(target), len(source))
        if copies:
            target[: len(target) - rest].view(copies, -1).copy_(source)
        if rest:
            target[-rest:].copy_(source[:rest])
    return SimpleNamespace(wait=lambda *_: True) if async_op else None


def _reflect_object(received: list[Any], sent: Any, group: Any = None) -> None:
    received[:] = [sent for _ in received]


def _reflect_ring(operations: list[Any]) -> list[Any]:
    """Context-parallel attention passes keys and values to a neighbour, and takes the other neighbour's."""
    sent, received = ([each.tensor for each in operations if (each.op is dist.isend) == out] for out in (True, False))
    return [_reflect(*pair, async_op=True) for pair in zip(received, sent, strict=True)]
