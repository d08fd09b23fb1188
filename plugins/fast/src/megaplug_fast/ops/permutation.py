"""Copy each token out to its experts, and add the copies back up."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.row_sums import sum_rows


class Copies(NamedTuple):
    """`fan` copies of each token, in some order."""

    tokens: Tensor
    """Each copy's token."""
    places: Tensor
    """[tokens * fan]: where each token's copies lie."""
    fan: int

    @classmethod
    def of(cls, order: Tensor, fan: int) -> Self:
        """`order` lists the copies, each numbered token * fan + j."""
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return cls(order // fan, places, fan)


def spread(x: Tensor, copies: Copies) -> Tensor:
    return _Spread.apply(x, copies)


def collect(y: Tensor, copies: Copies, residual: Tensor) -> Tensor:
    """Add each token's copies to `residual`."""
    return _Collect.apply(y, residual, copies)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return sum_rows(x, 1, copies.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_rows(grad.contiguous(), ctx.copies.fan, ctx.copies.places), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, residual: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return sum_rows(y, copies.fan, copies.places, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return sum_rows(grad.contiguous(), 1, ctx.copies.tokens), grad, None
