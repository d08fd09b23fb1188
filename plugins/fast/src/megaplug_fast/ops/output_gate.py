"""Gate a mixer's heads: by a sigmoid in attention, and by a SiLU after an RMS norm in GDN."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.output_gate import apply_gate, apply_gate_backward
from megaplug_fast.ops.gradients import SharedGradient, add_partials
from megaplug_fast.ops.norm import Norm


def gate_heads(
    x: Tensor, projected: Tensor, shared: SharedGradient, gate_of: Callable[[Tensor], Tensor], norm: Norm | None = None
) -> Tensor:
    """`gate_of` cuts the gate out of the projection, as [tokens, groups, heads, size]. `x` has as many elements."""
    return _Gate.apply(x.contiguous(), projected.detach(), shared, gate_of, *norm or (None, 0.0, 0.0))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, projected: Tensor, shared: SharedGradient, gate_of: Callable[[Tensor], Tensor], *norm: Any
    ) -> Tensor:
        ctx.save_for_backward(x, gate := gate_of(projected))
        ctx.norm, ctx.shared, ctx.gate_of = norm, shared, gate_of
        return apply_gate(x, gate, *norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate), (gain, eps, shift), grad_gate = ctx.saved_tensors, ctx.norm, ctx.gate_of(ctx.shared.values)
        grad_x, partials = apply_gate_backward(x, gate, gain, eps, shift, grad.contiguous(), grad_gate)
        return grad_x, None, None, None, None if gain is None else add_partials(gain, partials), None, None
