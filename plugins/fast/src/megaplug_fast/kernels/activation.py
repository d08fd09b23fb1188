"""SwiGLU and squared ReLU, optionally times a weight for each row, such as a router's probability."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def activate(x: Tensor, gated: bool, row_weights: Tensor | None = None) -> Tensor:
    """`gated` is SwiGLU on [gate, value] halves; otherwise squared ReLU."""
    return _Activation.apply(x, row_weights, gated)


def _launch(kernel: Any, x: Tensor, gated: bool, *tensors: Tensor | None) -> None:
    width = x.size(1) // (1 + gated)
    block = min(512, triton.next_power_of_2(width))
    rows = 2048 // block
    kernel[(triton.cdiv(len(x), rows),)](x, *tensors, len(x), WIDTH=width, GATED=gated, BLOCK=block, ROWS=rows)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_weights: Tensor | None, gated: bool) -> Tensor:
        ctx.save_for_backward(x, row_weights)
        ctx.gated = gated
        output = x.new_empty(len(x), x.size(1) // (1 + gated))
        _launch(_forward, x, gated, row_weights, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, row_weights = ctx.saved_tensors
        grad_x, grad_weights = torch.empty_like(x), None if row_weights is None else torch.empty_like(row_weights)
        _launch(_backward, x, ctx.gated, row_weights, grad.contiguous(), grad_x, grad_weights)
        return grad_x, grad_weights, None


@triton.jit(do_not_specialize=["count"])
def _forward(
    inputs: tl.tensor, row_weights: tl.tensor, outputs: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        at, inside = rows * (WIDTH + WIDTH * GATED) + columns, (rows < count) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, other=0).to(tl.float32)
        if GATED:
            y = x * tl.sigmoid(x) * tl.load(inputs + at + WIDTH, inside, other=0).to(tl.float32)
        else:
            y = tl.where(x < 0, 0, x * x)
        if row_weights is not None:
            y *= tl.load(row_weights + rows, rows < count, other=0).to(tl.float32)
        tl.store(outputs + rows * WIDTH + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    inputs: tl.tensor, row_weights: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor, grad_weights: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        at, inside = rows * (WIDTH + WIDTH * GATED) + columns, (rows < count) & (columns < WIDTH)
        x = tl.load(inputs + at, inside, other=0).to(tl.float32)
        grad = tl.load(grads + rows * WIDTH + columns, inside, other=0).to(tl.float32)
        if GATED:
            value, opened = tl.load(inputs + at + WIDTH, inside, other=0).to(tl.float32), tl.sigmoid(x)
            y, slope = x * opened * value, value * opened * (1 + x * (1 - opened))
        else:
            y, slope = tl.where(x < 0, 0, x * x), tl.where(x < 0, 0, 2 * x)
        if row_weights is not None:
            total += grad * y
            grad *= tl.load(row_weights + rows, rows < count, other=0).to(tl.float32)
        tl.store(grad_inputs + at, grad * slope, inside)
        if GATED:
            tl.store(grad_inputs + at + WIDTH, grad * x * opened, inside)
    if row_weights is not None:
        tl.store(grad_weights + rows, tl.sum(total, 1, keep_dims=True), rows < count)
