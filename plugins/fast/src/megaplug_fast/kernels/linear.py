"""A linear layer without bias, which can add its output to the residual stream in place."""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.gradients import add_product, already_added


def linear(x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
    return _Linear.apply(x, weight, residual)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        if residual is None:
            return x @ weight.t()
        ctx.mark_dirty(residual)
        return residual.addmm_(x, weight.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad @ ctx.weight
        add_product(ctx.weight, grad, *ctx.saved_tensors)
        return grad_x, already_added(ctx.weight), grad if ctx.needs_input_grad[2] else None
