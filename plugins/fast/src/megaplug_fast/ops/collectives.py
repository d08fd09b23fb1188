"""Collectives along the first dimension. Each starts its work, and returns a function that waits for the result."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

type Pending = Callable[[], Tensor]


def ready(x: Tensor) -> Pending:
    return lambda: x


def all_gather(x: Tensor, group: ProcessGroup) -> Pending:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    return _after(dist.all_gather_into_tensor(whole, x, group=group, async_op=True), whole)


def reduce_scatter(x: Tensor, group: ProcessGroup) -> Pending:
    share = x.new_empty(len(x) // group.size(), *x.shape[1:])
    return _after(dist.reduce_scatter_tensor(share, x, group=group, async_op=True), share)


def all_reduce(x: Tensor, group: ProcessGroup) -> Pending:
    """In place."""
    return _after(dist.all_reduce(x, group=group, async_op=True), x) if group.size() > 1 else ready(x)


def all_to_all(x: Tensor, group: ProcessGroup) -> Pending:
    """Equal parts."""
    received = x.new_empty(x.shape)
    return _after(dist.all_to_all_single(received, x, group=group, async_op=True), received)


def _after(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait
