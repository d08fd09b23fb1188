"""The RMS norm at the start of a residual branch, and the post-norm that some models have at its end.

The first saves only the normed input, so the branch may add its result to the input in place. Its backward kernel also
adds the residual's gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.norm import rms_norm, rms_norm_backward
from megaplug_fast.kernels.triton.post_norm import add_normed, add_normed_backward
from megaplug_fast.ops.gradients import add_partial_gradients


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    gamma_offset: float
    """This is added to the weight. It is 1 with `layernorm_zero_centered_gamma`, and 0 otherwise."""


NO_NORM = (None, 0.0, 0.0)
"""A kernel whose norm is optional takes this in place of the fields of a `Norm`."""


def norm_and_residual(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the normed `x`, and the residual, which shares the memory of `x`. All are [tokens, hidden size]."""
    return _NormAndResidual.apply(x.contiguous(), *norm)


def post_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    """Return residual + norm(x). All are [tokens, hidden size]."""
    return _PostNorm.apply(x.contiguous(), residual, *norm)


class _NormAndResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, gamma_offset: float) -> tuple[Tensor, Tensor]:
        normed, rstd = rms_norm(x, weight, eps, gamma_offset)
        ctx.save_for_backward(normed, rstd)
        ctx.weight = weight
        ctx.gamma_offset = gamma_offset
        # Autograd would treat `x` itself as a view of the input, and forbid overwriting it.
        return normed, x.data

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        normed, rstd = ctx.saved_tensors
        grads = (grad_normed.contiguous(), grad_residual.contiguous())
        grad_x, partials = rms_norm_backward(normed, rstd, ctx.weight, ctx.gamma_offset, *grads)
        return grad_x, add_partial_gradients(ctx.weight, partials), None, None


class _PostNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, gamma_offset: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.norm = Norm(weight, eps, gamma_offset)
        return add_normed(x, residual, weight, eps, gamma_offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, eps, gamma_offset = ctx.norm
        grad_x, partials = add_normed_backward(x, weight, eps, gamma_offset, grad.contiguous())
        return grad_x, grad, add_partial_gradients(weight, partials), None, None
