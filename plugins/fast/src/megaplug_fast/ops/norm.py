"""The start of a residual branch: an RMS norm.

Only the normed input is kept, so the branch may add its result to the input in place. The backward pass also adds
the gradient that skipped the branch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.norm import normalize, normalize_backward
from megaplug_fast.ops.gradients import add_partials


class Norm(NamedTuple):
    gain: Tensor
    eps: float
    shift: float
    """1 where the gain is stored less one, else 0."""


def branch(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the normed `x`, and the residual, which shares the memory of `x`."""
    return _Branch.apply(x.contiguous(), *norm)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, shift: float) -> tuple[Tensor, Tensor]:
        normed, scales = normalize(x, gain, eps, shift)
        ctx.save_for_backward(normed, scales)
        ctx.gain, ctx.shift = gain, shift
        return normed, x.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor, skipped: Tensor) -> tuple[Tensor | None, ...]:
        (normed, scales), grads = ctx.saved_tensors, (grad.contiguous(), skipped.contiguous())
        grad_x, partials = normalize_backward(normed, scales, ctx.gain, ctx.shift, *grads)
        return grad_x, add_partials(ctx.gain, partials), None, None
