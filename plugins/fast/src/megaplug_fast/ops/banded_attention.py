"""Causal attention within each sample of a packed row, by this plugin's own kernels."""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.banded_attention import LOG2_E, attend, attend_backward
from megaplug_fast.rows import Bands


def banded_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bands: Bands, scale: float | None
) -> Tensor:
    """The query, key, value and result are [tokens, heads, head dim]. `sinks` has one more logit for each head."""
    scale = query.size(2) ** -0.5 if scale is None else scale
    return _BandedAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), sinks, bands, scale)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bands: Bands, scale: float
    ) -> Tensor:
        output, lse = attend(query, key, value, sinks, bands, scale)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.bands = bands
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        *grads, deltas = attend_backward(query, key, value, ctx.bands, ctx.scale, output, lse, grad.contiguous())
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            # A sink has no value, so its probability only takes away from the output.
            sink_probs = torch.exp2(sinks.float()[:, None] * LOG2_E - lse)
            grad_sinks = -(sink_probs * deltas).sum(1).to(sinks.dtype)
        return *grads, grad_sinks, None, None
