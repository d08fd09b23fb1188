"""Gated attention's norm and rotation of queries or keys, in one pass each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.norm import norm_backward
from megaplug_fast.kernels.triton.output_gate import head_offsets
from megaplug_fast.kernels.triton.partials import PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv


def norm_and_rotate(x: Tensor, gain: Tensor, eps: float, shift: float, cos_sin: Tensor) -> Tensor:
    """From a strided [tokens, groups, heads, size] to [tokens, groups * heads, size].

    `cos_sin` is [tokens, 2, pairs]: cosines and sines. Feature i is paired with i + pairs; the rest stay unrotated.
    """
    count, sizes = _layout(x, cos_sin)
    output = x.new_empty(len(x), count // len(x), x.size(3))
    _forward[(cdiv(count, sizes["ROWS"]),)](x, gain, cos_sin, output, count, eps, shift, **sizes)
    return output


def norm_and_rotate_backward(
    x: Tensor, gain: Tensor, eps: float, shift: float, cos_sin: Tensor, grad: Tensor, grad_x: Tensor
) -> Tensor:
    """Fill `grad_x`, whose strides are those of `x`, and return the partial gradients of the gain."""
    count, sizes = _layout(x, cos_sin)
    programs = min(2 * PROGRAMS, cdiv(count, sizes["ROWS"]))
    partials = x.new_empty(programs, sizes["SIZE"], dtype=torch.float32)
    _backward[(programs,)](x, gain, cos_sin, grad, grad_x, partials, count, eps, shift, **sizes)
    return partials


def _layout(x: Tensor, cos_sin: Tensor) -> tuple[int, dict[str, int]]:
    tokens, groups, heads, size = x.shape
    sizes = {"TOKEN_STRIDE": x.stride(0), "GROUP_STRIDE": x.stride(1), "GROUPS": groups, "HEADS": heads, "SIZE": size}
    return tokens * groups * heads, sizes | {"PAIRS": cos_sin.size(2), "ROWS": 2048 // size, "num_warps": 8}


@triton.jit
def _by_half(
    lower: tl.tensor, upper: tl.tensor, columns: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Read from `lower` for each pair's first feature and from `upper` for its second. Zero beyond the pairs."""
    first = tl.load(lower + columns, inside & (columns < PAIRS), other=0).to(tl.float32)
    return first + tl.load(upper + columns, inside & (columns >= PAIRS) & (columns < 2 * PAIRS), other=0).to(tl.float32)


@triton.jit
def _load_cos_sin(
    cos_sin: tl.tensor, token: tl.tensor, columns: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """What a feature and its partner are each multiplied by."""
    cosines = cos_sin + token * (2 * PAIRS)
    cosine = tl.where(columns < 2 * PAIRS, _by_half(cosines, cosines - PAIRS, columns, inside, PAIRS), 1)
    sine = _by_half(cosines + PAIRS, cosines, columns, inside, PAIRS)
    return cosine, tl.where(columns < PAIRS, -sine, sine)


@triton.jit(do_not_specialize=["count"])
def _forward(
    inputs: tl.tensor, weight: tl.tensor, cos_sin: tl.tensor, outputs: tl.tensor, count: tl.tensor, eps: tl.tensor,
    shift: tl.tensor, TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)[None, :]
    heads, inside = inputs + head_offsets(rows, TOKEN_STRIDE, GROUP_STRIDE, GROUPS, HEADS, SIZE), rows < count
    x = tl.load(heads + columns, inside, other=0).to(tl.float32)
    partner = _by_half(heads + PAIRS, heads - PAIRS, columns, inside, PAIRS)
    partner *= _by_half(weight + PAIRS, weight - PAIRS, columns, columns < SIZE, PAIRS) + shift
    cosine, sine = _load_cos_sin(cos_sin, rows // (GROUPS * HEADS), columns, inside, PAIRS)
    y = x * (tl.load(weight + columns).to(tl.float32) + shift) * cosine + partner * sine
    y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    tl.store(outputs + rows.to(tl.int64) * SIZE + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    inputs: tl.tensor, weight: tl.tensor, cos_sin: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor,
    partials: tl.tensor, count: tl.tensor, eps: tl.tensor, shift: tl.tensor, TOKEN_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns, total = tl.arange(0, SIZE)[None, :], tl.zeros((ROWS, SIZE), tl.float32)
    gain = tl.load(weight + columns).to(tl.float32) + shift
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        at, inside = head_offsets(rows, TOKEN_STRIDE, GROUP_STRIDE, GROUPS, HEADS, SIZE) + columns, rows < count
        x, heads = tl.load(inputs + at, inside, other=0).to(tl.float32), grads + rows.to(tl.int64) * SIZE
        cosine, sine = _load_cos_sin(cos_sin, rows // (GROUPS * HEADS), columns, inside, PAIRS)
        grad = tl.load(heads + columns, inside, other=0).to(tl.float32) * cosine
        grad -= _by_half(heads + PAIRS, heads - PAIRS, columns, inside, PAIRS) * sine
        unit, grad_x = norm_backward(x, grad * gain, eps, SIZE)
        total += grad * unit
        tl.store(grad_inputs + at, grad_x, inside)
    tl.store(partials + tl.program_id(0) * SIZE + columns, tl.sum(total, 0, keep_dims=True))
