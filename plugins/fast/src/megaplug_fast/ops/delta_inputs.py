"""From GDN's input projection, [query, key, value, gate, beta, alpha], to what the gated delta rule takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.convolution import convolve, convolve_backward
from megaplug_fast.kernels.triton.delta_gates import decay_and_strength, decay_and_strength_backward
from megaplug_fast.ops.gradients import SharedGradient, add_partials


class Heads(NamedTuple):
    keys: int
    values: int
    size: int

    def split(self, projected: Tensor) -> list[Tensor]:
        """What is convolved and the gate, each as [tokens, heads, size], then beta and alpha side by side."""
        widths = [count * self.size for count in (2 * self.keys + self.values, self.values)]
        *wide, gates = projected.split([*widths, 2 * self.values], dim=1)
        return [*(part.unflatten(1, (-1, self.size)) for part in wide), gates]

    def gate(self, projected: Tensor) -> Tensor:
        return self.split(projected)[1][:, None]


def delta_inputs(
    projected: Tensor, shared: SharedGradient, weights: Sequence[Tensor], positions: Tensor, heads: Heads
) -> tuple[Tensor, ...]:
    """`weights` are the convolution's, A_log and dt_bias. Returns query, key, value, log decay and write strength."""
    return _Inputs.apply(projected, shared, positions, heads, *weights)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, shared: SharedGradient, positions: Tensor, heads: Heads, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(projected, positions)
        ctx.weights, ctx.shared, ctx.heads = weights, shared, heads
        (x, _, gates), (taps, a_log, dt_bias) = heads.split(projected), weights
        return *convolve(x, taps, positions, heads.keys), *decay_and_strength(gates, a_log, dt_bias, positions)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (projected, positions), heads, gradient = ctx.saved_tensors, ctx.heads, ctx.shared.take()
        (x, _, gates), (grad_x, _, grad_gates) = heads.split(projected), heads.split(gradient)
        (taps, a_log, dt_bias), whole = ctx.weights, [grad.contiguous() for grad in grads]
        grad_taps = convolve_backward(x, taps, positions, heads.keys, whole[:3], grad_x)
        others = decay_and_strength_backward(gates, a_log, dt_bias, positions, whole[3:], grad_gates)
        return gradient, None, None, None, *map(add_partials, ctx.weights, (grad_taps, *others))
