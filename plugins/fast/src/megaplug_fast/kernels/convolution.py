"""GDN's causal convolution of width four with its SiLU, and for queries and keys their L2 norm, in one pass each way.

A program walks along the tokens with the last three in registers, and forgets them where a sample starts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS = 4
_FORWARD, _BACKWARD = {"SPAN": 32, "AHEAD": 3}, {"SPAN": 64, "AHEAD": 6}
"""The tokens that one program takes, and how many ahead it loads."""


def convolve(x: Tensor, taps: Tensor, positions: Tensor, *, unit: bool, repeat: int) -> Tensor:
    """`x` is [tokens, heads, size] and `taps` [heads * size, 1, 4]. Each head of the result stands `repeat` times."""
    output = x.new_empty(len(x), x.size(1) * repeat, x.size(2))
    grid, sizes = _layout(x, unit, repeat, _FORWARD)
    _forward[grid](x, taps, positions, output, len(x), **sizes)
    return output


def new_partials(tokens: int, taps: Tensor) -> Tensor:
    return taps.new_empty(triton.cdiv(tokens, _BACKWARD["SPAN"]), *taps.shape, dtype=torch.float32)


def convolve_backward(
    x: Tensor, taps: Tensor, positions: Tensor, grad: Tensor, grad_x: Tensor, partials: Tensor, *, unit: bool
) -> None:
    """Fill `grad_x`, whose strides are those of `x`, and the partial gradients of `taps`."""
    grid, sizes = _layout(x, unit, grad.size(1) // x.size(1), _BACKWARD)
    _backward[grid](x, taps, positions, grad.contiguous(), grad_x, partials, len(x), partials.stride(0), **sizes)


def _layout(x: Tensor, unit: bool, repeat: int, walk: dict[str, int]) -> tuple[tuple[int, int], dict[str, int]]:
    tokens, heads, size = x.shape
    group = min(_HEADS, heads & -heads)
    sizes = {"STRIDE": x.stride(0), "CHANNELS": heads * size, "SIZE": size, "UNIT": unit, "REPEAT": repeat}
    return (heads // group, triton.cdiv(tokens, walk["SPAN"])), sizes | walk | {"GROUP": group}


@triton.jit
def _start(
    inputs: tl.tensor, taps: tl.tensor, positions: tl.tensor, channels: tl.tensor, first: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The taps, and the inputs before token `first`, each by how many tokens back it is."""
    position, x, w = tl.load(positions + first), inputs + first.to(tl.int64) * STRIDE + channels, taps + channels * 4
    return (
        tl.load(w + 3).to(tl.float32),
        tl.load(w + 2).to(tl.float32),
        tl.load(w + 1).to(tl.float32),
        tl.load(w).to(tl.float32),
        tl.load(x - STRIDE, position >= 1, other=0).to(tl.float32),
        tl.load(x - 2 * STRIDE, position >= 2, other=0).to(tl.float32),
        tl.load(x - 3 * STRIDE, position >= 3, other=0).to(tl.float32),
    )


@triton.jit
def _forward(
    inputs: tl.tensor, taps: tl.tensor, positions: tl.tensor, outputs: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, UNIT: tl.constexpr, REPEAT: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    heads, columns = tl.program_id(0) * GROUP + tl.arange(0, GROUP)[:, None], tl.arange(0, SIZE)[None, :]
    channels, first = heads * SIZE + columns, tl.program_id(1) * SPAN
    w0, w1, w2, w3, x1, x2, x3 = _start(inputs, taps, positions, channels, first, STRIDE)
    for step in tl.range(0, SPAN, num_stages=AHEAD):
        token = (first + step).to(tl.int64)
        inside = token < tokens
        x0 = tl.load(inputs + token * STRIDE + channels, inside, other=0).to(tl.float32)
        going = tl.load(positions + token, inside, other=0) > 0
        x1, x2, x3 = tl.where(going, x1, 0), tl.where(going, x2, 0), tl.where(going, x3, 0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        y = mixed * tl.sigmoid(mixed)
        if UNIT:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
        for copy in tl.static_range(REPEAT):
            tl.store(outputs + (token * CHANNELS + heads * SIZE) * REPEAT + copy * SIZE + columns, y, inside)
        x1, x2, x3 = x0, x1, x2


@triton.jit
def _backward(
    inputs: tl.tensor, taps: tl.tensor, positions: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor,
    partials: tl.tensor, tokens: tl.tensor, PARTIAL_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, SIZE: tl.constexpr, UNIT: tl.constexpr, REPEAT: tl.constexpr,
    GROUP: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    heads, columns = tl.program_id(0) * GROUP + tl.arange(0, GROUP)[:, None], tl.arange(0, SIZE)[None, :]
    channels, first = heads * SIZE + columns, tl.program_id(1) * SPAN
    w0, w1, w2, w3, x1, x2, x3 = _start(inputs, taps, positions, channels, first, STRIDE)
    zero = tl.zeros((GROUP, SIZE), tl.float32)
    dw0, dw1, dw2, dw3, dx1, dx2, dx3 = zero, zero, zero, zero, zero, zero, zero
    # An input's gradient is complete three tokens later, so the walk goes that far into the next program's span.
    for step in tl.range(0, SPAN + 3, num_stages=AHEAD):
        token = (first + step).to(tl.int64)
        inside = token < tokens
        x0 = tl.load(inputs + token * STRIDE + channels, inside, other=0).to(tl.float32)
        at = grads + (token * CHANNELS + heads * SIZE) * REPEAT + columns
        grad = tl.load(at, inside, other=0).to(tl.float32)
        for copy in tl.static_range(1, REPEAT):
            grad += tl.load(at + copy * SIZE, inside, other=0).to(tl.float32)
        position = tl.load(positions + token, inside, other=0)
        x1, x2, x3 = tl.where(position > 0, x1, 0), tl.where(position > 0, x2, 0), tl.where(position > 0, x3, 0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        opened = tl.sigmoid(mixed)
        if UNIT:
            y = mixed * opened
            scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
            grad = (grad - y * (tl.sum(grad * y, 1, keep_dims=True) * scale * scale)) * scale
        grad *= opened * (1 + mixed * (1 - opened))
        complete = tl.where(position >= 3, dx3 + w3 * grad, dx3)
        tl.store(grad_inputs + (token - 3) * STRIDE + channels, complete, (step >= 3) & (token - 3 < tokens))
        dx3 = tl.where(position >= 2, dx2 + w2 * grad, dx2)
        dx2 = tl.where(position >= 1, dx1 + w1 * grad, dx1)
        dx1 = w0 * grad
        grad = tl.where(step < SPAN, grad, 0)
        dw0, dw1, dw2, dw3 = dw0 + grad * x0, dw1 + grad * x1, dw2 + grad * x2, dw3 + grad * x3
        x1, x2, x3 = x0, x1, x2
    mine = partials + tl.program_id(1).to(tl.int64) * PARTIAL_STRIDE + channels[:, :, None] * 4 + tl.arange(0, 4)
    tl.store(mine, tl.join(tl.join(dw3, dw1), tl.join(dw2, dw0)).reshape(GROUP, SIZE, 4))
