"""FlashQLA's kernels, with each chunk's starting state kept for the backward pass instead of worked out again.

That takes twice the memory of the values. It calls functions below FlashQLA's interface, as release 0.1.3 has them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from flash_qla.ops.gated_delta_rule import chunk as qla
from flash_qla.ops.gated_delta_rule.chunk.hopper import fused_fwd
from torch import Tensor


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, offsets: Tensor) -> Tensor:
    """From a zero state in each segment, with as many key heads as value heads. The inputs are contiguous."""
    return _Rule.apply(q, k, v, g, beta, offsets)


@contextlib.contextmanager
def whole_heads() -> Iterator[None]:
    """FlashQLA would cut the heads finer for a row with few segments, and stop the step to compile that kernel."""
    stock, fused_fwd.TARGET_NUM_CTAS = fused_fwd.TARGET_NUM_CTAS, 0
    try:
        yield
    finally:
        fused_fwd.TARGET_NUM_CTAS = stock


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, offsets: Tensor) -> Tensor:
        g = qla.chunk_local_cumsum(g, qla.CHUNK_SIZE, offsets)
        inputs = (q, k, v, qla.kkt_solve(k, beta, qla.CHUNK_SIZE, offsets), g, beta)
        output, states, _ = qla.fused_gdr_fwd(*inputs, output_final_state=False, output_h=True, cu_seqlens=offsets)
        ctx.save_for_backward(*inputs, states)
        ctx.offsets = offsets  # this very object, on which FlashQLA has noted the chunks
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        q, k, v, g, beta, _ = qla.fused_gdr_bwd(*inputs, grad.contiguous(), None, states, cu_seqlens=ctx.offsets)
        g = qla.chunk_local_cumsum(g, qla.CHUNK_SIZE, ctx.offsets, reverse=True, zero_last_chunk=True)
        return q, k, v, g, beta, None
