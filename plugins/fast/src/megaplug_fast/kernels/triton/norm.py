"""An RMS norm whose backward pass needs only the normed rows: it divides the gain out again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.partials import PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv, power_of_two


def normalize(x: Tensor, gain: Tensor, eps: float, shift: float) -> tuple[Tensor, Tensor]:
    """The normed rows, and what each was scaled by. `shift` is added to the gain. Not for FP16."""
    normed, scales, tile = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32), _tile(x.size(1))
    _forward[(cdiv(len(x), tile["ROWS"]),)](x, gain, normed, scales, len(x), eps, shift, **tile)
    return normed, scales


def normalize_backward(
    normed: Tensor, scales: Tensor, gain: Tensor, shift: float, grad: Tensor, skipped: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The input's gradient plus `skipped`, and the partial gradients of the gain unless it is frozen."""
    (tokens, width), tile = normed.shape, _tile(normed.size(1))
    programs = min(PROGRAMS, cdiv(tokens, tile["ROWS"]))
    grad_x, partials = torch.empty_like(normed), scales.new_empty(programs, width) if gain.requires_grad else None
    _backward[(programs,)](normed, scales, gain, grad, skipped, grad_x, partials, tokens, shift, **tile)
    return grad_x, partials


def _tile(width: int) -> dict[str, int]:
    block = power_of_two(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 4096 // block), "num_warps": 8}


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
    if partials is not None:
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
