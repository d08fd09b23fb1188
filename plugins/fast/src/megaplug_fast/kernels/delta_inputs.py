"""From GDN's input projection, [query, key, value, gate, beta, alpha], to what the gated delta rule takes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.convolution import convolve, convolve_backward
from megaplug_fast.kernels.gradients import Projection
from megaplug_fast.kernels.partials import add_partials

_ROWS = 64
_FORGET = tl.constexpr(-60.0)
"""The log decay at a sample's first token. It leaves 1e-26 of the state, which no FP32 sum can see, so the rule
may run through several samples in one go. Where the state is zero anyway, it changes nothing."""


class Heads(NamedTuple):
    keys: int
    values: int
    size: int

    def split(self, projected: Tensor) -> list[Tensor]:
        """What is convolved and the gate, each as [tokens, heads, size], then beta and alpha side by side."""
        widths = [count * self.size for count in (2 * self.keys + self.values, self.values)]
        *wide, gates = projected.split([*widths, 2 * self.values], dim=1)
        return [*(part.unflatten(1, (-1, self.size)) for part in wide), gates]


def delta_inputs(
    projected: Tensor, shared: Projection, weights: tuple[Tensor, Tensor, Tensor], positions: Tensor, heads: Heads
) -> tuple[Tensor, ...]:
    """`weights` are the convolution's, A_log and dt_bias. Returns query, key, value, log decay and write strength."""
    return _Inputs.apply(projected, *weights, shared, positions, heads)


def _sizes(gates: Tensor) -> dict[str, int]:
    count = gates.size(1) // 2
    return {"STRIDE": gates.stride(0), "HEADS": count, "BLOCK": triton.next_power_of_2(count), "ROWS": _ROWS}


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, kernel: Tensor, a_log: Tensor, dt_bias: Tensor,
        shared: Projection, positions: Tensor, heads: Heads,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.save_for_backward(projected, positions)
        ctx.weights, ctx.shared, ctx.heads = (kernel, a_log, dt_bias), shared, heads
        (x, _, raw), tokens = heads.split(projected), len(projected)
        mixed = convolve(x, kernel, positions, heads.keys)
        gates = [projected.new_empty(tokens, heads.values, dtype=torch.float32) for _ in range(2)]
        _gates[(triton.cdiv(tokens, _ROWS),)](raw, a_log, dt_bias, positions, *gates, tokens, **_sizes(raw))
        return *mixed, *gates

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        projected, positions = ctx.saved_tensors
        (kernel, a_log, dt_bias), heads, gradient = ctx.weights, ctx.heads, ctx.shared.take_gradient()
        (x, _, raw), (grad_x, _, grad_raw) = heads.split(projected), heads.split(gradient)
        grad_kernel = convolve_backward(x, kernel, positions, heads.keys, grads[:3], grad_x)
        programs = triton.cdiv(len(x), _ROWS)
        partials = projected.new_empty(2, programs, heads.values, dtype=torch.float32)
        tensors = (raw, a_log, dt_bias, positions, *(grad.contiguous() for grad in grads[3:]), grad_raw, partials)
        _gates_backward[(programs,)](*tensors, len(x), **_sizes(raw))
        return gradient, *map(add_partials, ctx.weights, (grad_kernel, *partials)), None, None, None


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


@triton.jit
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


@triton.jit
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
