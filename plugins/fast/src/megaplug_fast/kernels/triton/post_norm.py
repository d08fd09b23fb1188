"""Gemma's post-norm: an RMS norm of a branch's result, which is added to the residual in the same pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.norm import norm_backward, row_tile
from megaplug_fast.kernels.triton.partials import REDUCTION_PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv


def add_normed(x: Tensor, residual: Tensor, weight: Tensor, eps: float, gamma_offset: float) -> Tensor:
    """Return residual + norm(x), all [tokens, width]. Gamma is `weight + gamma_offset`."""
    output = torch.empty_like(x)
    tile = row_tile(x.size(1))
    _forward[(cdiv(len(x), tile["ROWS"]),)](x, residual, weight, output, len(x), eps, gamma_offset, **tile)
    return output


def add_normed_backward(
    x: Tensor, weight: Tensor, eps: float, gamma_offset: float, grad: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of `x`, and the weight's partial gradients unless it is frozen."""
    tokens, width = x.shape
    tile = row_tile(width)
    programs = min(REDUCTION_PROGRAMS, cdiv(tokens, tile["ROWS"]))
    grad_x = torch.empty_like(x)
    partials = x.new_empty(programs, width, dtype=torch.float32) if weight.requires_grad else None
    _backward[(programs,)](x, weight, grad, grad_x, partials, tokens, eps, gamma_offset, **tile)
    return grad_x, partials


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs: tl.tensor, residuals: tl.tensor, weight: tl.tensor, outputs: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    gamma_offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < tokens) & (columns < WIDTH)
    x = tl.load(inputs + offsets, mask, other=0).to(tl.float32)
    residual = tl.load(residuals + offsets, mask, other=0).to(tl.float32)
    gamma = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + gamma_offset
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(outputs + offsets, residual + x * rstd * gamma, mask)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    inputs: tl.tensor, weight: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor, partials: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor, gamma_offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    gamma = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + gamma_offset
    grad_gamma = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offsets = rows * WIDTH + columns
        mask = (rows < tokens) & (columns < WIDTH)
        x = tl.load(inputs + offsets, mask, other=0).to(tl.float32)
        grad = tl.load(grads + offsets, mask, other=0).to(tl.float32)
        x_hat, grad_x = norm_backward(x, grad * gamma, eps, WIDTH)
        grad_gamma += grad * x_hat
        tl.store(grad_inputs + offsets, grad_x, mask)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(grad_gamma, 0, keep_dims=True), columns < WIDTH)
