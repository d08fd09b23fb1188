"""Mamba-2 between its two projections: convolution, scan, gate and norm.

The backward pass recomputes the convolution and the SSM states, so only the input and the scan's output are saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.convolution import convolve_channels, convolve_channels_backward
from megaplug_fast.kernels.triton.gated_norm import gated_norm, gated_norm_backward
from megaplug_fast.kernels.triton.scan import Scan
from megaplug_fast.ops.gradients import add_partial_gradients


class Mixer(NamedTuple):
    """This rank's parameters of a `MambaMixer`, without its projections."""

    conv_weight: Tensor
    conv_bias: Tensor
    dt_bias: Tensor
    a_log: Tensor
    d_skip: Tensor
    """Mamba's D, [heads]."""
    norm_weight: Tensor
    eps: float
    groups: int

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return self.conv_weight, self.conv_bias, self.dt_bias, self.a_log, self.d_skip, self.norm_weight

    def __call__(self, projected: Tensor, positions: Tensor) -> Tensor:
        """Turn the output of `in_proj`, whose columns are [z, x, B, C, dt], into [tokens, heads * head dim].

        `positions` holds each token's position in its sample.
        """
        return _Mixer.apply(projected, positions, self, *self.parameters)

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Return views of the gate z, of xBC and of dt."""
        return projected.split_with_sizes([len(self.norm_weight), len(self.conv_bias), len(self.d_skip)], dim=1)

    def prepare_scan(self, xbc: Tensor, dt: Tensor, positions: Tensor) -> Scan:
        """Run the convolution, and return the scan over its output."""
        convolved = convolve_channels(xbc, self.conv_weight, self.conv_bias, positions)
        head_dim = len(self.norm_weight) // len(self.d_skip)
        return Scan(convolved, dt, self.dt_bias, self.a_log, self.d_skip, positions, self.groups, head_dim)


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, positions: Tensor, mixer: Mixer, *parameters: Tensor) -> Tensor:
        gate, xbc, dt = mixer.split(projected)
        y = mixer.prepare_scan(xbc, dt, positions).forward()
        ctx.save_for_backward(projected, y, positions)
        ctx.mixer = mixer
        return gated_norm(y, gate, mixer.norm_weight, mixer.eps, mixer.groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, y, positions = ctx.saved_tensors
        mixer = ctx.mixer
        grad_projected = torch.empty_like(projected)
        gate, xbc, dt = mixer.split(projected)
        grad_gate, grad_xbc, grad_dt = mixer.split(grad_projected)
        # Each stage rebinds `grad`, which frees the gradient that it has read.
        grad, norm_partials = gated_norm_backward(
            y, gate, mixer.norm_weight, mixer.eps, mixer.groups, grad.contiguous(), grad_gate
        )
        grad, scan_partials = mixer.prepare_scan(xbc, dt, positions).backward(grad, grad_dt)
        conv_partials = convolve_channels_backward(xbc, mixer.conv_weight, mixer.conv_bias, positions, grad, grad_xbc)
        partials = (*conv_partials, *scan_partials, norm_partials)
        return grad_projected, None, None, *map(add_partial_gradients, mixer.parameters, partials)
