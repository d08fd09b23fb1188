"""From Mamba's input projection, [gate, x, B, C, step], to its normed output: convolution, scan, gate and norm.

The backward pass redoes the convolution and the states, so only the projection and the scan's output are kept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.convolution import convolve_channels, convolve_channels_backward
from megaplug_fast.kernels.triton.gated_norm import gated_norm, gated_norm_backward
from megaplug_fast.kernels.triton.scan import Scan
from megaplug_fast.ops.gradients import add_partials


class Mixer(NamedTuple):
    taps: Tensor
    bias: Tensor
    step_bias: Tensor
    a_log: Tensor
    skip: Tensor
    gain: Tensor
    eps: float
    groups: int

    def __call__(self, projected: Tensor, positions: Tensor, runs: Tensor) -> Tensor:
        """`positions` is each token's place in its sample, and `runs` cuts the row between some samples."""
        return _Mix.apply(projected, positions, runs, self, *self[:6])

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        return projected.split_with_sizes([len(self.gain), len(self.bias), len(self.skip)], dim=1)

    def scan(self, x: Tensor, steps: Tensor, positions: Tensor, runs: Tensor) -> Scan:
        mixed = convolve_channels(x, self.taps, self.bias, positions)
        return Scan(mixed, steps, *self[2:5], positions, runs, self.groups, len(self.gain) // len(self.skip))


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, positions: Tensor, runs: Tensor, mixer: Mixer, *weights: Tensor) -> Tensor:
        gate, x, steps = mixer.split(projected)
        y = mixer.scan(x, steps, positions, runs).forward()
        ctx.save_for_backward(projected, y, positions, runs)
        ctx.mixer = mixer
        return gated_norm(y, gate, *mixer[5:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (projected, y, positions, runs), mixer = ctx.saved_tensors, ctx.mixer
        gradient = torch.empty_like(projected)
        (gate, x, steps), (grad_gate, grad_x, grad_steps) = mixer.split(projected), mixer.split(gradient)
        grad, grad_gain = gated_norm_backward(
            y, gate, mixer.gain, mixer.eps, mixer.groups, grad.contiguous(), grad_gate
        )
        grad, of_scan = mixer.scan(x, steps, positions, runs).backward(grad, grad_steps)
        of_convolution = convolve_channels_backward(x, mixer.taps, mixer.bias, positions, grad, grad_x)
        return gradient, None, None, None, *map(add_partials, mixer[:6], (*of_convolution, *of_scan, grad_gain))
