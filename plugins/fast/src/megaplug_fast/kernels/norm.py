"""RMS norm at the start of a residual branch. Its backward pass also adds the gradient that skipped the branch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.gradients import add_partials

PROGRAMS = 528
"""For kernels that sum a weight's gradient over all tokens: four on each multiprocessor of an H100."""


def norm_and_residual(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    """Return the normed `x`, and `x` itself for the branch to add its result to."""
    return _Norm.apply(x.contiguous(), weight, eps, float(zero_centered))


def _tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 4096 // block), "num_warps": 8}


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, shift: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        ctx.weight, ctx.numbers = weight, (len(x), eps, shift)
        normed, tile = torch.empty_like(x), _tile(x.size(1))
        _forward[(triton.cdiv(len(x), tile["ROWS"]),)](x, weight, normed, *ctx.numbers, **tile)
        return normed, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, skipped: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        tile = _tile(x.size(1))
        programs = min(PROGRAMS, triton.cdiv(len(x), tile["ROWS"]))
        grad_x, partials = torch.empty_like(x), x.new_empty(programs, x.size(1), dtype=torch.float32)
        tensors = (x, ctx.weight, grad.contiguous(), skipped.contiguous(), grad_x, partials)
        _backward[(programs,)](*tensors, *ctx.numbers, **tile)
        return grad_x, add_partials(ctx.weight, partials), None, None


@triton.jit
def _forward(
    inputs: tl.tensor, weight: tl.tensor, outputs: tl.tensor, tokens: tl.tensor, eps: tl.tensor, shift: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    x = tl.load(inputs + at, inside, other=0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + shift
    tl.store(outputs + at, x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * gain, inside)


@triton.jit
def _backward(
    inputs: tl.tensor, weight: tl.tensor, grads: tl.tensor, skipped: tl.tensor, grad_inputs: tl.tensor,
    partials: tl.tensor, tokens: tl.tensor, eps: tl.tensor, shift: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + shift
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, other=0).to(tl.float32)
        grad = tl.load(grads + at, inside, other=0).to(tl.float32)
        other = tl.load(skipped + at, inside, other=0).to(tl.float32)
        unit, grad_x = norm_backward(x, grad * gain, eps, WIDTH)
        total += grad * unit
        tl.store(grad_inputs + at, grad_x + other, inside)
    tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def norm_backward(x: tl.tensor, grad: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For rows divided by their root mean square: those rows, and the gradient of `x`."""
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    unit = x * scale
    return unit, (grad - unit * (tl.sum(grad * unit, 1, keep_dims=True) / WIDTH)) * scale
