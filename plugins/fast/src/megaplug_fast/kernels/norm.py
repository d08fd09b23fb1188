"""The start of a residual branch: an RMS norm.

Only the normed input is kept, so the branch may add its result to the input in place. The backward pass divides the
gain out again, and adds the gradient that skipped the branch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.partials import PROGRAMS, add_partials


def branch(x: Tensor, gain: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    """Return the normed `x`, and the residual, which shares the memory of `x`. Not for FP16."""
    return _Branch.apply(x.contiguous(), gain, eps, float(zero_centered))


def _tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 4096 // block), "num_warps": 8}


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, shift: float) -> tuple[Tensor, Tensor]:
        normed, scales, tile = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32), _tile(x.size(1))
        _forward[(triton.cdiv(len(x), tile["ROWS"]),)](x, gain, normed, scales, len(x), eps, shift, **tile)
        ctx.save_for_backward(normed, scales)
        ctx.gain, ctx.shift = gain, shift
        return normed, x.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor, skipped: Tensor) -> tuple[Tensor | None, ...]:
        normed, scales = ctx.saved_tensors
        (tokens, width), tile = normed.shape, _tile(normed.size(1))
        programs = min(PROGRAMS, triton.cdiv(tokens, tile["ROWS"]))
        grad_x, partials = torch.empty_like(normed), scales.new_empty(programs, width)
        tensors = (normed, scales, ctx.gain, grad.contiguous(), skipped.contiguous(), grad_x, partials)
        _backward[(programs,)](*tensors, tokens, ctx.shift, **tile)
        return grad_x, add_partials(ctx.gain, partials), None, None


@triton.jit
def _gain(weight: tl.tensor, columns: tl.tensor, shift: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Never quite zero. BF16 has the range to keep a product with 1e-20 as exactly as any other."""
    gain = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + shift
    return tl.where(tl.abs(gain) < 1e-20, 1e-20, gain)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs: tl.tensor, weight: tl.tensor, outputs: tl.tensor, scales: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    shift: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    x = tl.load(inputs + at, inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(outputs + at, x * scale * _gain(weight, columns, shift, WIDTH), inside)
    tl.store(scales + rows, scale, rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    normed: tl.tensor, scales: tl.tensor, weight: tl.tensor, grads: tl.tensor, skipped: tl.tensor,
    grad_inputs: tl.tensor, partials: tl.tensor, tokens: tl.tensor, shift: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns, total = tl.arange(0, BLOCK)[None, :], tl.zeros((ROWS, BLOCK), tl.float32)
    gain = _gain(weight, columns, shift, WIDTH)
    undo = 1 / gain
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        unit = tl.load(normed + at, inside, other=0).to(tl.float32) * undo
        grad = tl.load(grads + at, inside, other=0).to(tl.float32)
        other = tl.load(skipped + at, inside, other=0).to(tl.float32)
        scale = tl.load(scales + rows, rows < tokens, other=0)
        total += grad * unit
        tl.store(grad_inputs + at, _without_radial(grad * gain, unit, WIDTH) * scale + other, inside)
    tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def _without_radial(grad: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return grad - unit * (tl.sum(grad * unit, 1, keep_dims=True) / WIDTH)


@triton.jit
def norm_backward(x: tl.tensor, grad: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For rows divided by their root mean square: those rows, and the gradient of `x`."""
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    unit = x * scale
    return unit, _without_radial(grad, unit, WIDTH) * scale
