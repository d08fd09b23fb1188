"""The start of a residual branch: an RMS norm, and usually a linear layer.

The backward pass also adds the gradient that skipped the branch, and redoes the normed input, which is not kept.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.gradients import add_product, already_added
from megaplug_fast.kernels.partials import PROGRAMS, add_partials


def branch(x: Tensor, gain: Tensor, eps: float, zero_centered: bool, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the normed `x`, times `weight` if there is one, and a copy of `x` for the branch to add its result to."""
    return _Branch.apply(x.contiguous(), gain, weight, eps, float(zero_centered))


def _tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 4096 // block), "num_warps": 8}


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, weight: Tensor | None, eps: float, shift: float) -> Any:
        ctx.save_for_backward(x)
        ctx.weights, ctx.numbers = (gain, weight), (len(x), eps, shift)
        normed, residual, tile = torch.empty_like(x), torch.empty_like(x), _tile(x.size(1))
        _forward[(triton.cdiv(len(x), tile["ROWS"]),)](x, gain, normed, residual, *ctx.numbers, **tile)
        return normed if weight is None else normed @ weight.t(), residual

    @staticmethod
    def backward(ctx: Any, grad: Tensor, skipped: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (gain, weight) = ctx.saved_tensors, ctx.weights
        tile = _tile(x.size(1))
        programs = min(PROGRAMS, triton.cdiv(len(x), tile["ROWS"]))
        grad_x, partials = torch.empty_like(x), x.new_empty(programs, x.size(1), dtype=torch.float32)
        grad_normed = grad.contiguous() if weight is None else grad @ weight
        normed = grad_normed if weight is not None and weight.requires_grad else None  # the kernel overwrites it
        tensors = (x, gain, grad_normed, skipped.contiguous(), grad_x, normed, partials)
        _backward[(programs,)](*tensors, *ctx.numbers, **tile)
        if normed is not None:
            add_product(weight, grad, normed)
        return grad_x, add_partials(gain, partials), None if weight is None else already_added(weight), None, None


@triton.jit
def _forward(
    inputs: tl.tensor, weight: tl.tensor, outputs: tl.tensor, copies: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    shift: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    x = tl.load(inputs + at, inside, other=0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + shift
    tl.store(copies + at, x, inside)
    tl.store(outputs + at, x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * gain, inside)


@triton.jit
def _backward(
    inputs: tl.tensor, weight: tl.tensor, grads: tl.tensor, skipped: tl.tensor, grad_inputs: tl.tensor,
    normed: tl.tensor, partials: tl.tensor, tokens: tl.tensor, eps: tl.tensor, shift: tl.tensor,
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
        if normed is not None:
            tl.store(normed + at, unit * gain, inside)
    tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def norm_backward(x: tl.tensor, grad: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For rows divided by their root mean square: those rows, and the gradient of `x`."""
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    unit = x * scale
    return unit, (grad - unit * (tl.sum(grad * unit, 1, keep_dims=True) / WIDTH)) * scale
