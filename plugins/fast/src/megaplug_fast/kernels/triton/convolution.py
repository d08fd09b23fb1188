"""The causal convolution of width four with its SiLU, in one pass each way: with GDN's L2 norms, or Mamba's bias.

A program walks along the tokens with the last three in registers, and forgets them where a sample starts.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

_FORWARD = {"GROUP": 2, "SPAN": 16, "AHEAD": 8, "num_warps": 1}
_BACKWARD = {"GROUP": 2, "SPAN": 96, "AHEAD": 6, "num_warps": 1}
"""The heads and the tokens that one program takes, and how many tokens ahead it loads."""


def convolve(x: Tensor, taps: Tensor, positions: Tensor, keys: int) -> list[Tensor]:
    """`x` is [tokens, heads, size]: `keys` query heads, as many key heads, and the values. `taps` is
    [heads * size, 1, 4]. Returns the three, with queries and keys repeated to as many heads as the values have."""
    outputs = [x.new_empty(len(x), x.size(1) - 2 * keys, x.size(2)) for _ in range(3)]
    _launch(x, keys, _FORWARD, taps, None, positions, *outputs, None, None, None)
    return outputs


def convolve_backward(
    x: Tensor, taps: Tensor, positions: Tensor, keys: int, grads: Sequence[Tensor], grad_x: Tensor
) -> Tensor | None:
    """Fill `grad_x`, whose strides are those of `x`, and return the partial gradients of `taps` unless it is frozen."""
    partials = _partials(x, taps)
    _launch(x, keys, _BACKWARD, taps, None, positions, *grads, grad_x, partials, None)
    return partials


def convolve_channels(x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """`x` is [tokens, channels], strided."""
    output = x.new_empty(x.shape)
    _launch(_as_heads(x), 0, _FORWARD, taps, bias, positions, None, None, output, None, None, None)
    return output


def convolve_channels_backward(
    x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor, grad: Tensor, grad_x: Tensor
) -> list[Tensor | None]:
    partials = [_partials(x, taps), _partials(x, bias)]
    _launch(_as_heads(x), 0, _BACKWARD, taps, bias, positions, None, None, grad, grad_x, *partials)
    return partials


def _as_heads(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, math.gcd(128, x.size(1))))


def _partials(x: Tensor, weight: Tensor) -> Tensor | None:
    programs = cdiv(len(x), _BACKWARD["SPAN"])
    return weight.new_empty(programs, *weight.shape, dtype=torch.float32) if weight.requires_grad else None


def _launch(x: Tensor, keys: int, walk: dict[str, int], *tensors: Tensor | None) -> None:
    tokens, heads, size = x.shape
    group = math.gcd(walk["GROUP"], keys, heads)
    sizes = {"STRIDE": x.stride(0), "KEYS": keys, "VALUES": heads - 2 * keys, "SIZE": size}
    _walk[(heads // group, cdiv(tokens, walk["SPAN"]))](x, *tensors, tokens, **sizes | walk | {"GROUP": group})


@triton.jit(do_not_specialize=["tokens"])
def _walk(
    inputs: tl.tensor, taps: tl.tensor, bias: tl.tensor, positions: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, grad_inputs: tl.tensor, grad_taps: tl.tensor, grad_bias: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
    SPAN: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """Forward without `grad_inputs`. With them, `queries`, `keys` and `values` are gradients."""
    head, first = tl.program_id(0) * GROUP, tl.program_id(1) * SPAN
    heads, columns = head + tl.arange(0, GROUP)[:, None], tl.arange(0, SIZE)[None, :]
    channels, position = heads * SIZE + columns, tl.load(positions + first)
    before, w = inputs + first.to(tl.int64) * STRIDE + channels, taps + channels * 4
    start = (  # the taps, then the inputs before the first token, each by how many tokens back it is
        tl.load(w + 3).to(tl.float32),
        tl.load(w + 2).to(tl.float32),
        tl.load(w + 1).to(tl.float32),
        tl.load(w).to(tl.float32),
        tl.load(before - STRIDE, position >= 1, other=0).to(tl.float32),
        tl.load(before - 2 * STRIDE, position >= 2, other=0).to(tl.float32),
        tl.load(before - 3 * STRIDE, position >= 3, other=0).to(tl.float32),
    )
    row, plain = (inputs + channels, positions, first, tokens), values + channels - 2 * KEYS * SIZE
    offset = None if bias is None else tl.load(bias + channels).to(tl.float32)
    mine = tl.program_id(1).to(tl.int64) * ((2 * KEYS + VALUES) * SIZE) + channels
    grad_x = None if grad_inputs is None else grad_inputs + channels
    grad_w = None if grad_taps is None else grad_taps + mine[:, :, None] * 4 + tl.arange(0, 4)
    grad_b = None if grad_bias is None else grad_bias + mine
    if KEYS > 0:
        if head < 2 * KEYS:
            units = (queries if head < KEYS else keys) + heads % KEYS * (VALUES // KEYS * SIZE) + columns
            _one_way(
                row, start, offset, units, grad_x, grad_w, grad_b, STRIDE, VALUES * SIZE, VALUES // KEYS, SPAN, AHEAD
            )
        else:
            _one_way(row, start, offset, plain, grad_x, grad_w, grad_b, STRIDE, VALUES * SIZE, 0, SPAN, AHEAD)
    else:
        _one_way(row, start, offset, plain, grad_x, grad_w, grad_b, STRIDE, VALUES * SIZE, 0, SPAN, AHEAD)


@triton.jit
def _one_way(
    row: tl.tensor, start: tl.tensor, bias: tl.tensor, heads: tl.tensor, grad_inputs: tl.tensor, grad_taps: tl.tensor,
    grad_bias: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr, SPAN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """`UNITS` is how many copies of each head are wanted with their L2 norm, or 0 for one without."""
    if grad_inputs is None:
        _forward(row, start, bias, heads, STRIDE, WIDTH, UNITS, SPAN, AHEAD)
    else:
        _backward(row, start, bias, heads, grad_inputs, grad_taps, grad_bias, STRIDE, WIDTH, UNITS, SPAN, AHEAD)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Without the division in Triton's own. It loses only FP32's last few bits."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _forward(
    row: tl.tensor, start: tl.tensor, bias: tl.tensor, outputs: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    UNITS: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    inputs, positions, first, tokens = row
    w0, w1, w2, w3, x1, x2, x3 = start
    for step in tl.range(0, SPAN, num_stages=AHEAD):
        token = (first + step).to(tl.int64)
        inside = token < tokens
        x0 = tl.load(inputs + token * STRIDE, inside, other=0).to(tl.float32)
        going = tl.load(positions + token, inside, other=0) > 0
        x1, x2, x3 = tl.where(going, x1, 0), tl.where(going, x2, 0), tl.where(going, x3, 0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        if bias is not None:
            mixed += bias
        y = mixed * _sigmoid(mixed)
        if UNITS > 0:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
        for copy in tl.static_range(UNITS if UNITS > 0 else 1):
            tl.store(outputs + (token * WIDTH + copy * y.shape[1]), y, inside)
        x1, x2, x3 = x0, x1, x2


@triton.jit
def _backward(
    row: tl.tensor, start: tl.tensor, bias: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor, grad_taps: tl.tensor,
    grad_bias: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, UNITS: tl.constexpr, SPAN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    inputs, positions, first, tokens = row
    w0, w1, w2, w3, x1, x2, x3 = start
    zero = tl.zeros_like(w0)
    db, dw0, dw1, dw2, dw3, dx1, dx2, dx3 = zero, zero, zero, zero, zero, zero, zero, zero
    # An input's gradient is complete three tokens later, so the walk goes that far into the next program's span.
    for step in tl.range(0, SPAN + 3, num_stages=AHEAD):
        token = (first + step).to(tl.int64)
        inside = token < tokens
        x0 = tl.load(inputs + token * STRIDE, inside, other=0).to(tl.float32)
        at = grads + token * WIDTH
        grad = tl.load(at, inside, other=0).to(tl.float32)
        for copy in tl.static_range(1, UNITS):
            grad += tl.load(at + copy * zero.shape[1], inside, other=0).to(tl.float32)
        position = tl.load(positions + token, inside, other=0)
        x1, x2, x3 = tl.where(position > 0, x1, 0), tl.where(position > 0, x2, 0), tl.where(position > 0, x3, 0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        if bias is not None:
            mixed += bias
        opened = _sigmoid(mixed)
        if UNITS > 0:
            y = mixed * opened
            scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
            grad = (grad - y * (tl.sum(grad * y, 1, keep_dims=True) * scale * scale)) * scale
        grad *= opened * (1 + mixed * (1 - opened))
        complete = tl.where(position >= 3, dx3 + w3 * grad, dx3)
        tl.store(grad_inputs + (token - 3) * STRIDE, complete, (step >= 3) & (token - 3 < tokens))
        dx3 = tl.where(position >= 2, dx2 + w2 * grad, dx2)
        dx2 = tl.where(position >= 1, dx1 + w1 * grad, dx1)
        dx1 = w0 * grad
        grad = tl.where(step < SPAN, grad, 0)
        dw0, dw1, dw2, dw3 = dw0 + grad * x0, dw1 + grad * x1, dw2 + grad * x2, dw3 + grad * x3
        db, x1, x2, x3 = db + grad, x0, x1, x2
    if grad_taps is not None:
        tl.store(grad_taps, tl.join(tl.join(dw3, dw1), tl.join(dw2, dw0)).reshape(grad_taps.shape))
    if grad_bias is not None:
        tl.store(grad_bias, db)
