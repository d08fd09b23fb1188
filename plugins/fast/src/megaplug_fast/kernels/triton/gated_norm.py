"""Mamba's output: times the SiLU of a gate, and then an RMS norm over each group of channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.norm import norm_backward
from megaplug_fast.kernels.triton.partials import PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float, groups: int) -> Tensor:
    """`gate` has the shape of `x`, and is strided."""
    output, sizes = torch.empty_like(x), _sizes(gate, groups)
    _forward[(cdiv(len(x), sizes["ROWS"]), groups)](x, gate, gain, output, len(x), eps, **sizes)
    return output


def gated_norm_backward(
    x: Tensor, gate: Tensor, gain: Tensor, eps: float, groups: int, grad: Tensor, grad_gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Fill `grad_gate`, whose strides are those of `gate`. Returns the gradient of `x`, and the gain's partial ones."""
    sizes = _sizes(gate, groups)
    programs = min(cdiv(2 * PROGRAMS, groups), cdiv(len(x), sizes["ROWS"]))
    grad_x, partials = torch.empty_like(x), x.new_empty(programs, x.size(1), dtype=torch.float32)
    _backward[(programs, groups)](x, gate, gain, grad, grad_x, grad_gate, partials, len(x), eps, **sizes, num_warps=8)
    return grad_x, partials


def _sizes(gate: Tensor, groups: int) -> dict[str, int]:
    size = gate.size(1) // groups
    return {"STRIDE": gate.stride(0), "WIDTH": gate.size(1), "SIZE": size, "ROWS": max(1, 2048 // size)}


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs: tl.tensor, gates: tl.tensor, weight: tl.tensor, outputs: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, inside = tl.program_id(1) * SIZE + tl.arange(0, SIZE)[None, :], rows < tokens
    gate = tl.load(gates + rows * STRIDE + columns, inside, other=0).to(tl.float32)
    x = tl.load(inputs + rows * WIDTH + columns, inside, other=0).to(tl.float32) * gate * tl.sigmoid(gate)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    tl.store(outputs + rows * WIDTH + columns, x * tl.load(weight + columns), inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    inputs: tl.tensor, gates: tl.tensor, weight: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor,
    grad_gates: tl.tensor, partials: tl.tensor, tokens: tl.tensor, eps: tl.tensor, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns, total = tl.program_id(1) * SIZE + tl.arange(0, SIZE)[None, :], tl.zeros((ROWS, SIZE), tl.float32)
    gain = tl.load(weight + columns).to(tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * WIDTH + columns, rows < tokens
        x, grad = (
            tl.load(inputs + at, inside, other=0).to(tl.float32),
            tl.load(grads + at, inside, other=0).to(tl.float32),
        )
        gate = tl.load(gates + rows * STRIDE + columns, inside, other=0).to(tl.float32)
        opened = tl.sigmoid(gate)
        unit, grad_gated = norm_backward(x * gate * opened, grad * gain, eps, SIZE)
        total += grad * unit
        tl.store(grad_inputs + at, grad_gated * gate * opened, inside)
        tl.store(grad_gates + rows * STRIDE + columns, grad_gated * x * opened * (1 + gate * (1 - opened)), inside)
    tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0, keep_dims=True))
