"""From GDN's beta and alpha to the write strength and the log decay that the gated delta rule takes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, power_of_two

_ROWS = 64
_FORGET = tl.constexpr(-60.0)
"""The log decay at a sample's first token. It leaves 1e-26 of the state, which no FP32 sum can see, so the rule
may run through several samples in one go. Where the state is zero anyway, it changes nothing."""


def decay_and_strength(gates: Tensor, a_log: Tensor, dt_bias: Tensor, positions: Tensor) -> list[Tensor]:
    """`gates` is beta and alpha side by side, strided. `positions` is each token's place in its sample."""
    tokens = len(gates)
    outputs = [gates.new_empty(tokens, len(a_log), dtype=torch.float32) for _ in range(2)]
    _gates[(cdiv(tokens, _ROWS),)](gates, a_log, dt_bias, positions, *outputs, tokens, **_sizes(gates))
    return outputs


def decay_and_strength_backward(
    gates: Tensor, a_log: Tensor, dt_bias: Tensor, positions: Tensor, grads: list[Tensor], grad_gates: Tensor
) -> Tensor:
    """Fill `grad_gates`, whose strides are those of `gates`. Returns the partial gradients of `a_log` and `dt_bias`."""
    programs = cdiv(len(gates), _ROWS)
    partials = gates.new_empty(2, programs, len(a_log), dtype=torch.float32)
    tensors = (gates, a_log, dt_bias, positions, *grads, grad_gates, partials)
    _gates_backward[(programs,)](*tensors, len(gates), **_sizes(gates))
    return partials


def _sizes(gates: Tensor) -> dict[str, int]:
    count = gates.size(1) // 2
    return {"STRIDE": gates.stride(0), "HEADS": count, "BLOCK": power_of_two(count), "ROWS": _ROWS}


@triton.jit
def _read(
    gates: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, rows: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The write strength, the log decay, and the latter's slope in alpha."""
    inside = (rows < tokens) & (heads < HEADS)
    beta = tl.load(gates + rows * STRIDE + heads, inside, other=0).to(tl.float32)
    alpha = tl.load(gates + rows * STRIDE + HEADS + heads, inside, other=0).to(tl.float32)
    alpha += tl.load(dt_bias + heads, heads < HEADS, other=0).to(tl.float32)
    rate = -tl.exp(tl.load(a_log + heads, heads < HEADS, other=0).to(tl.float32))
    small = tl.exp(-tl.abs(alpha))
    softplus = tl.maximum(alpha, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return tl.sigmoid(beta), rate * softplus, rate * tl.sigmoid(alpha)


@triton.jit(do_not_specialize=["tokens"])
def _gates(
    gates: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, positions: tl.tensor, decays: tl.tensor,
    strengths: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, heads = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    strength, decay, _ = _read(gates, a_log, dt_bias, rows, heads, tokens, STRIDE, HEADS)
    decay = tl.where(tl.load(positions + rows, rows < tokens, other=0) > 0, decay, _FORGET)
    tl.store(decays + rows * HEADS + heads, decay, (rows < tokens) & (heads < HEADS))
    tl.store(strengths + rows * HEADS + heads, strength, (rows < tokens) & (heads < HEADS))


@triton.jit(do_not_specialize=["tokens"])
def _gates_backward(
    gates: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, positions: tl.tensor, grad_decays: tl.tensor,
    grad_strengths: tl.tensor, grad_gates: tl.tensor, partials: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, heads = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < tokens) & (heads < HEADS)
    strength, decay, slope = _read(gates, a_log, dt_bias, rows, heads, tokens, STRIDE, HEADS)
    going = tl.load(positions + rows, rows < tokens, other=0) > 0
    grad_decay = tl.load(grad_decays + rows * HEADS + heads, inside & going, other=0)
    grad_strength = tl.load(grad_strengths + rows * HEADS + heads, inside, other=0)
    tl.store(grad_gates + rows * STRIDE + heads, grad_strength * strength * (1 - strength), inside)
    tl.store(grad_gates + rows * STRIDE + HEADS + heads, grad_decay * slope, inside)
    mine = partials + tl.program_id(0) * HEADS + heads
    tl.store(mine, tl.sum(grad_decay * decay, 0, keep_dims=True), heads < HEADS)
    tl.store(mine + tl.num_programs(0) * HEADS, tl.sum(grad_decay * slope, 0, keep_dims=True), heads < HEADS)
