"""An RMS norm whose backward pass needs only its output. It divides gamma out again to recover the normalized input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.partials import REDUCTION_PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv, next_power_of_2


def rms_norm(x: Tensor, weight: Tensor, eps: float, gamma_offset: float) -> tuple[Tensor, Tensor]:
    """Return the normed `x`, [tokens, width], and each row's inverse RMS. Gamma is `weight + gamma_offset`.

    `x` must not be FP16, whose range is too small for `_load_gamma`.
    """
    normed = torch.empty_like(x)
    rstd = x.new_empty(len(x), dtype=torch.float32)
    tile = row_tile(x.size(1))
    _forward[(cdiv(len(x), tile["ROWS"]),)](x, weight, normed, rstd, len(x), eps, gamma_offset, **tile)
    return normed, rstd


def rms_norm_backward(
    normed: Tensor, rstd: Tensor, weight: Tensor, gamma_offset: float, grad: Tensor, grad_residual: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the input's gradient plus `grad_residual`, and the weight's partial gradients unless it is frozen."""
    tokens, width = normed.shape
    tile = row_tile(width)
    programs = min(REDUCTION_PROGRAMS, cdiv(tokens, tile["ROWS"]))
    grad_x = torch.empty_like(normed)
    partials = rstd.new_empty(programs, width) if weight.requires_grad else None
    _backward[(programs,)](normed, rstd, weight, grad, grad_residual, grad_x, partials, tokens, gamma_offset, **tile)
    return grad_x, partials


def row_tile(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 4096 // block), "num_warps": 8}


@triton.jit
def _load_gamma(weight: tl.tensor, columns: tl.tensor, gamma_offset: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Replace a gamma of zero by 1e-20, so that it can be divided out. BF16 has the range to lose nothing by that."""
    gamma = tl.load(weight + columns, columns < WIDTH, other=0).to(tl.float32) + gamma_offset
    return tl.where(tl.abs(gamma) < 1e-20, 1e-20, gamma)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs: tl.tensor, weight: tl.tensor, outputs: tl.tensor, rstds: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    gamma_offset: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < tokens) & (columns < WIDTH)
    x = tl.load(inputs + offsets, mask, other=0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    tl.store(outputs + offsets, x * rstd * _load_gamma(weight, columns, gamma_offset, WIDTH), mask)
    tl.store(rstds + rows, rstd, rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    normed: tl.tensor, rstds: tl.tensor, weight: tl.tensor, grads: tl.tensor, grad_residuals: tl.tensor,
    grad_inputs: tl.tensor, partials: tl.tensor, tokens: tl.tensor, gamma_offset: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)[None, :]
    grad_gamma = tl.zeros((ROWS, BLOCK), tl.float32)
    gamma = _load_gamma(weight, columns, gamma_offset, WIDTH)
    inverse_gamma = 1 / gamma
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offsets = rows * WIDTH + columns
        mask = (rows < tokens) & (columns < WIDTH)
        x_hat = tl.load(normed + offsets, mask, other=0).to(tl.float32) * inverse_gamma
        grad = tl.load(grads + offsets, mask, other=0).to(tl.float32)
        grad_residual = tl.load(grad_residuals + offsets, mask, other=0).to(tl.float32)
        rstd = tl.load(rstds + rows, rows < tokens, other=0)
        grad_gamma += grad * x_hat
        tl.store(grad_inputs + offsets, _project_out(grad * gamma, x_hat, WIDTH) * rstd + grad_residual, mask)
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(grad_gamma, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def _project_out(grad: tl.tensor, x_hat: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Remove from each row of `grad` its component along `x_hat`, since the norm ignores a change of length."""
    return grad - x_hat * (tl.sum(grad * x_hat, 1, keep_dims=True) / WIDTH)


@triton.jit
def norm_backward(x: tl.tensor, grad: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return `x` divided by its rows' RMS, and the gradient of `x`. `grad` is the gradient of the former."""
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x_hat = x * rstd
    return x_hat, _project_out(grad, x_hat, WIDTH) * rstd
