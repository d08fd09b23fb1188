"""Differentiable collectives along the first dimension. Each one's gradient is its partner."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

type Group = Any
type Collective = Callable[[Tensor, Group], Tensor]


def _keep(tensor: Tensor, group: Group) -> Tensor:
    return tensor.view_as(tensor)


def _sum(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gather(tensor: Tensor, group: Group) -> Tensor:
    whole = tensor.new_empty(len(tensor) * group.size(), *tensor.shape[1:])
    dist.all_gather_into_tensor(whole, tensor.contiguous(), group=group)
    return whole


def _sum_and_split(tensor: Tensor, group: Group) -> Tensor:
    return _sum(tensor, group).unflatten(0, (group.size(), -1))[group.rank()].clone()


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.partner = group, backward
        return forward(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.partner(gradient, ctx.group), None, None, None


def share(tensor: Tensor, group: Group) -> Tensor:
    """Mark a tensor that every rank holds and uses for its own part of the work."""
    return _Pair.apply(tensor, group, _keep, _sum)


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    return _Pair.apply(tensor, group, _sum, _keep)


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    return _Pair.apply(tensor, group, _gather, _sum_and_split)


def reduce_scatter(tensor: Tensor, group: Group) -> Tensor:
    return _Pair.apply(tensor, group, _sum_and_split, _gather)
