"""Gate a mixer's heads: by a sigmoid in attention, and by a SiLU after an RMS norm in GDN."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.norm import norm_backward
from megaplug_fast.kernels.triton.partials import PROGRAMS
from megaplug_fast.kernels.triton.sizes import cdiv


def apply_gate(x: Tensor, gate: Tensor, gain: Tensor | None, eps: float, shift: float) -> Tensor:
    """`gate` is a strided [tokens, groups, heads, size], and `x` has as many elements. `gain` is GDN's norm's."""
    count, sizes = _layout(gate)
    output = x.new_empty(len(gate), x.numel() // len(gate))
    _forward[(cdiv(count, sizes["ROWS"]),)](x, gate, gain, output, count, eps, shift, **sizes)
    return output


def apply_gate_backward(
    x: Tensor, gate: Tensor, gain: Tensor | None, eps: float, shift: float, grad: Tensor, grad_gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Fill `grad_gate`, whose strides are those of `gate`. Returns the gradient of `x`, and the gain's partial ones."""
    count, sizes = _layout(gate)
    programs = min(2 * PROGRAMS, cdiv(count, sizes["ROWS"]))
    grad_x, partials = torch.empty_like(x), x.new_empty(programs, sizes["SIZE"], dtype=torch.float32)
    _backward[(programs,)](x, gate, gain, grad, grad_x, grad_gate, partials, count, eps, shift, **sizes, num_warps=8)
    return grad_x, partials


def _layout(gate: Tensor) -> tuple[int, dict[str, int]]:
    tokens, groups, heads, size = gate.shape
    strides = {"TOKEN_STRIDE": gate.stride(0), "GROUP_STRIDE": gate.stride(1)}
    return tokens * groups * heads, strides | {"GROUPS": groups, "HEADS": heads, "SIZE": size, "ROWS": 2048 // size}


@triton.jit
def head_offsets(
    rows: tl.tensor, TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where each head starts in a strided [tokens, groups, heads, size] view, heads being numbered in order."""
    token = (rows // (GROUPS * HEADS)).to(tl.int64)
    return token * TOKEN_STRIDE + (rows // HEADS % GROUPS * GROUP_STRIDE + rows % HEADS * SIZE)


@triton.jit(do_not_specialize=["count"])
def _forward(
    inputs: tl.tensor, gates: tl.tensor, weight: tl.tensor, outputs: tl.tensor, count: tl.tensor, eps: tl.tensor,
    shift: tl.tensor, TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)[None, :]
    at, inside = rows.to(tl.int64) * SIZE + columns, rows < count
    gate_at = head_offsets(rows, TOKEN_STRIDE, GROUP_STRIDE, GROUPS, HEADS, SIZE) + columns
    x = tl.load(inputs + at, inside, other=0).to(tl.float32)
    gate = tl.load(gates + gate_at, inside, other=0).to(tl.float32)
    if weight is not None:
        gain = tl.load(weight + columns).to(tl.float32) + shift
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps) * gain * gate
    tl.store(outputs + at, x * tl.sigmoid(gate), inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    inputs: tl.tensor, gates: tl.tensor, weight: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor,
    grad_gates: tl.tensor, partials: tl.tensor, count: tl.tensor, eps: tl.tensor, shift: tl.tensor,
    TOKEN_STRIDE: tl.constexpr, GROUP_STRIDE: tl.constexpr, GROUPS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    columns, total = tl.arange(0, SIZE)[None, :], tl.zeros((ROWS, SIZE), tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        at, inside = rows.to(tl.int64) * SIZE + columns, rows < count
        gate_at = head_offsets(rows, TOKEN_STRIDE, GROUP_STRIDE, GROUPS, HEADS, SIZE) + columns
        x = tl.load(inputs + at, inside, other=0).to(tl.float32)
        gate = tl.load(gates + gate_at, inside, other=0).to(tl.float32)
        grad = tl.load(grads + at, inside, other=0).to(tl.float32)
        opened = tl.sigmoid(gate)
        if weight is not None:
            gain = tl.load(weight + columns).to(tl.float32) + shift
            unit, grad_x = norm_backward(x, grad * gate * opened * gain, eps, SIZE)
            total += grad * gate * opened * unit
            grad_gate = grad * unit * gain * opened * (1 + gate * (1 - opened))
        else:
            grad_x, grad_gate = grad * opened, grad * x * opened * (1 - opened)
        tl.store(grad_inputs + at, grad_x, inside)
        tl.store(grad_gates + gate_at, grad_gate, inside)
    tl.store(partials + tl.program_id(0) * SIZE + columns, tl.sum(total, 0, keep_dims=True))
