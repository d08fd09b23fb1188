"""FlashQLA's kernels, with each chunk's starting state saved for the backward pass instead of recomputed.

The states take twice the memory of the values. This calls functions below FlashQLA's interface, as release 0.1.3 has
them.
"""

import contextlib
from typing import Any

import torch
from flash_qla.ops.gated_delta_rule import chunk as qla
from torch import Tensor

from core_hooks import Seam

_KEEPING_STATES = Seam("flash_qla.ops.gated_delta_rule:chunk", "keeping each chunk's state", check_at_start=False)
_TARGET_THREAD_BLOCKS = Seam(
    "flash_qla.ops.gated_delta_rule.chunk.hopper.fused_fwd:TARGET_NUM_CTAS",
    "using one forward kernel for rows with any number of samples",
    check_at_start=False,
)


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Run the rule from a zero state in each segment. The inputs are contiguous, with a key head per value head."""
    return _RuleWithKeptStates.apply(q, k, v, g, beta, cu_seqlens, torch.is_grad_enabled())


def with_chunks(cu_seqlens: Tensor, offsets: Tensor, indices: Tensor) -> Tensor:
    """Return `cu_seqlens`, with the tables of chunks attached that FlashQLA would otherwise work out on the CPU.

    FlashQLA's own tables go wrong on an empty segment. Its kernels skip one, if it is not the first.
    """
    cu_seqlens._flash_qla_prepared_varlen = (qla.CHUNK_SIZE, offsets, len(indices), indices)  # type: ignore[attr-defined]
    return cu_seqlens


def whole_heads() -> contextlib.AbstractContextManager[None]:
    """Keep FlashQLA from splitting the heads for a row with few segments, which would compile a kernel in the step."""
    return _TARGET_THREAD_BLOCKS.replaced(0)


class _RuleWithKeptStates(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, has_backward: bool
    ) -> Tensor:
        g_cumsum = qla.chunk_local_cumsum(g, qla.CHUNK_SIZE, cu_seqlens)
        kkt_inverse = qla.kkt_solve(k, beta, qla.CHUNK_SIZE, cu_seqlens)
        inputs = (q, k, v, kkt_inverse, g_cumsum, beta)
        output, states, _ = qla.fused_gdr_fwd(
            *inputs, output_final_state=False, output_h=has_backward, cu_seqlens=cu_seqlens
        )
        ctx.save_for_backward(*inputs, states)
        # FlashQLA has cached the chunks' indices for this very object, so it does not go through `save_for_backward`.
        ctx.cu_seqlens = cu_seqlens
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        grad_q, grad_k, grad_v, grad_g_cumsum, grad_beta, _ = qla.fused_gdr_bwd(
            *inputs, grad_output.contiguous(), None, states, cu_seqlens=ctx.cu_seqlens
        )
        grad_g = qla.chunk_local_cumsum(
            grad_g_cumsum, qla.CHUNK_SIZE, ctx.cu_seqlens, reverse=True, zero_last_chunk=True
        )
        return grad_q, grad_k, grad_v, grad_g, grad_beta, None, None
