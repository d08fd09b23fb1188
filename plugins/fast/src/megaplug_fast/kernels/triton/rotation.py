"""Attention's QK norm and RoPE, either or both, in one kernel for each direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.norm import norm_backward
from megaplug_fast.kernels.triton.output_gate import head_offsets
from megaplug_fast.kernels.triton.partials import REDUCTION_PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv, next_power_of_2


def norm_and_rotate(
    x: Tensor, cos_sin: Tensor | None, weight: Tensor | None, eps: float, gamma_offset: float
) -> Tensor:
    """Turn a strided [tokens, groups, heads, head dim] into a contiguous [tokens, groups * heads, head dim].

    Without `weight` there is no norm, and without `cos_sin` no rotation. `cos_sin` is [tokens, 2, pairs], and holds
    cosines and sines. Feature i is rotated with feature i + pairs, and the features from 2 * pairs on are not rotated.
    """
    num_rows, sizes = _layout(x, cos_sin)
    output = x.new_empty(len(x), num_rows // len(x), x.size(3))
    _forward[(cdiv(num_rows, sizes["ROWS"]),)](x, weight, cos_sin, output, num_rows, eps, gamma_offset, **sizes)
    return output


def norm_and_rotate_backward(
    x: Tensor | None, cos_sin: Tensor | None, grad: Tensor, grad_x: Tensor, weight: Tensor | None, eps: float,
    gamma_offset: float,
) -> Tensor | None:  # fmt: skip
    """Fill `grad_x`, which has the strides of `x`. Return the weight's partial gradients, unless it is frozen.

    Only the norm needs `x`.
    """
    num_rows, sizes = _layout(grad_x, cos_sin)
    programs = cdiv(num_rows, sizes["ROWS"])
    partials = None
    if weight is not None and weight.requires_grad:
        programs = min(2 * REDUCTION_PROGRAMS, programs)
        partials = grad.new_empty(programs, sizes["HEAD_DIM"], dtype=torch.float32)
    _backward[(programs,)](x, weight, cos_sin, grad, grad_x, partials, num_rows, eps, gamma_offset, **sizes)
    return partials


def _layout(x: Tensor, cos_sin: Tensor | None) -> tuple[int, dict[str, int]]:
    """Return the number of rows and the kernels' constants. A row is one head of one token."""
    tokens, groups, heads, head_dim = x.shape
    block = next_power_of_2(head_dim)
    return tokens * groups * heads, {
        "TOKEN_STRIDE": x.stride(0),
        "GROUP_STRIDE": x.stride(1),
        "GROUPS": groups,
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "PAIRS": 0 if cos_sin is None else cos_sin.size(2),
        "BLOCK": block,
        "ROWS": 2048 // block,
        "num_warps": 8,
    }


@triton.jit
def _load_halves(
    lower: tl.tensor, upper: tl.tensor, columns: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Load each pair's first feature from `lower` and its second from `upper`. Unrotated features get zero."""
    first = tl.load(lower + columns, mask & (columns < PAIRS), other=0).to(tl.float32)
    return first + tl.load(upper + columns, mask & (columns >= PAIRS) & (columns < 2 * PAIRS), other=0).to(tl.float32)


@triton.jit
def _load_cos_sin(
    cos_sin: tl.tensor, token: tl.tensor, columns: tl.tensor, mask: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Return the factors of each feature and of its partner in the rotation. An unrotated feature gets 1 and 0."""
    cosines = cos_sin + token.to(tl.int64) * (2 * PAIRS)
    cosine = tl.where(columns < 2 * PAIRS, _load_halves(cosines, cosines - PAIRS, columns, mask, PAIRS), 1)
    sine = _load_halves(cosines + PAIRS, cosines, columns, mask, PAIRS)
    return cosine, tl.where(columns < PAIRS, -sine, sine)


@triton.jit(do_not_specialize=["num_rows"])
def _forward(
    inputs: tl.tensor, weight: tl.tensor, cos_sin: tl.tensor, outputs: tl.tensor, num_rows: tl.tensor, eps: tl.tensor,
    gamma_offset: tl.tensor, TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    heads = inputs + head_offsets(rows, TOKEN_STRIDE, GROUP_STRIDE, GROUPS, HEADS, HEAD_DIM)
    in_head = columns < HEAD_DIM
    mask = (rows < num_rows) & in_head
    x = tl.load(heads + columns, mask, other=0).to(tl.float32)
    y = x
    if weight is not None:
        y *= tl.load(weight + columns, in_head, other=0).to(tl.float32) + gamma_offset
    if cos_sin is not None:
        partner = _load_halves(heads + PAIRS, heads - PAIRS, columns, mask, PAIRS)
        if weight is not None:
            partner *= _load_halves(weight + PAIRS, weight - PAIRS, columns, in_head, PAIRS) + gamma_offset
        cosine, sine = _load_cos_sin(cos_sin, rows // (GROUPS * HEADS), columns, mask, PAIRS)
        y = y * cosine + partner * sine
    if weight is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    tl.store(outputs + rows.to(tl.int64) * HEAD_DIM + columns, y, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _backward(
    inputs: tl.tensor, weight: tl.tensor, cos_sin: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor,
    partials: tl.tensor, num_rows: tl.tensor, eps: tl.tensor, gamma_offset: tl.tensor, TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    in_head = columns < HEAD_DIM
    grad_gamma = tl.zeros((ROWS, BLOCK), tl.float32)
    if weight is not None:
        gamma = tl.load(weight + columns, in_head, other=0).to(tl.float32) + gamma_offset
    for first in range(tl.program_id(0) * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        offsets = head_offsets(rows, TOKEN_STRIDE, GROUP_STRIDE, GROUPS, HEADS, HEAD_DIM) + columns
        mask = (rows < num_rows) & in_head
        grad_heads = grads + rows.to(tl.int64) * HEAD_DIM
        grad = tl.load(grad_heads + columns, mask, other=0).to(tl.float32)
        if cos_sin is not None:
            cosine, sine = _load_cos_sin(cos_sin, rows // (GROUPS * HEADS), columns, mask, PAIRS)
            grad = grad * cosine - _load_halves(grad_heads + PAIRS, grad_heads - PAIRS, columns, mask, PAIRS) * sine
        if weight is not None:
            x = tl.load(inputs + offsets, mask, other=0).to(tl.float32)
            x_hat, grad_x = norm_backward(x, grad * gamma, eps, HEAD_DIM)
            grad_gamma += grad * x_hat
            grad = grad_x
        tl.store(grad_inputs + offsets, grad, mask)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * HEAD_DIM + columns, tl.sum(grad_gamma, 0, keep_dims=True), in_head)
