"""GDN's causal convolution of width four with its SiLU, and for queries and keys their L2 norm, in one pass each way.

A program walks along the tokens with the last three in registers, and forgets them where a sample starts.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_FORWARD = {"GROUP": 2, "SPAN": 16, "AHEAD": 8, "num_warps": 1}
_BACKWARD = {"GROUP": 2, "SPAN": 96, "AHEAD": 6, "num_warps": 1}
"""The heads and the tokens that one program takes, and how many tokens ahead it loads."""


def convolve(x: Tensor, taps: Tensor, positions: Tensor, keys: int) -> list[Tensor]:
    """`x` is [tokens, heads, size]: `keys` query heads, as many key heads, and the values. `taps` is
    [heads * size, 1, 4]. Returns the three, with queries and keys repeated to as many heads as the values have."""
    outputs = [x.new_empty(len(x), x.size(1) - 2 * keys, x.size(2)) for _ in range(3)]
    _launch(x, keys, _FORWARD, taps, positions, *outputs, None, None)
    return outputs


def convolve_backward(
    x: Tensor, taps: Tensor, positions: Tensor, keys: int, grads: Sequence[Tensor], grad_x: Tensor
) -> Tensor:
    """Fill `grad_x`, whose strides are those of `x`, and return the partial gradients of `taps`."""
    partials = taps.new_empty(triton.cdiv(len(x), _BACKWARD["SPAN"]), *taps.shape, dtype=torch.float32)
    _launch(x, keys, _BACKWARD, taps, positions, *grads, grad_x, partials)
    return partials


def _launch(x: Tensor, keys: int, walk: dict[str, int], *tensors: Tensor | None) -> None:
    tokens, heads, size = x.shape
    group = min(walk["GROUP"], keys & -keys)
    sizes = {"STRIDE": x.stride(0), "KEYS": keys, "VALUES": heads - 2 * keys, "SIZE": size}
    _walk[(heads // group, triton.cdiv(tokens, walk["SPAN"]))](x, *tensors, tokens, **sizes | walk | {"GROUP": group})


@triton.jit(do_not_specialize=["tokens"])
def _walk(
    inputs: tl.tensor, taps: tl.tensor, positions: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    grad_inputs: tl.tensor, partials: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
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
    row = (inputs + channels, positions, first, tokens)
    if grad_inputs is not None:
        mine = partials + tl.program_id(1).to(tl.int64) * ((2 * KEYS + VALUES) * SIZE * 4)
        results = (grad_inputs + channels, mine + channels[:, :, None] * 4 + tl.arange(0, 4))
    if head < 2 * KEYS:
        units = (queries if head < KEYS else keys) + heads % KEYS * (VALUES // KEYS * SIZE) + columns
        if grad_inputs is None:
            _forward(row, start, units, STRIDE, VALUES * SIZE, True, VALUES // KEYS, SPAN, AHEAD)
        else:
            _backward(row, start, units, results, STRIDE, VALUES * SIZE, True, VALUES // KEYS, SPAN, AHEAD)
    elif grad_inputs is None:
        _forward(row, start, values + channels - 2 * KEYS * SIZE, STRIDE, VALUES * SIZE, False, 1, SPAN, AHEAD)
    else:
        grads = values + channels - 2 * KEYS * SIZE
        _backward(row, start, grads, results, STRIDE, VALUES * SIZE, False, 1, SPAN, AHEAD)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Without the division in Triton's own. It loses only FP32's last few bits."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _forward(
    row: tl.tensor, start: tl.tensor, outputs: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    UNIT: tl.constexpr, REPEAT: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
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
        y = mixed * _sigmoid(mixed)
        if UNIT:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
        for copy in tl.static_range(REPEAT):
            tl.store(outputs + (token * WIDTH + copy * y.shape[1]), y, inside)
        x1, x2, x3 = x0, x1, x2


@triton.jit
def _backward(
    row: tl.tensor, start: tl.tensor, grads: tl.tensor, results: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    UNIT: tl.constexpr, REPEAT: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    inputs, positions, first, tokens = row
    w0, w1, w2, w3, x1, x2, x3 = start
    grad_inputs, partials = results
    zero = tl.zeros_like(w0)
    dw0, dw1, dw2, dw3, dx1, dx2, dx3 = zero, zero, zero, zero, zero, zero, zero
    # An input's gradient is complete three tokens later, so the walk goes that far into the next program's span.
    for step in tl.range(0, SPAN + 3, num_stages=AHEAD):
        token = (first + step).to(tl.int64)
        inside = token < tokens
        x0 = tl.load(inputs + token * STRIDE, inside, other=0).to(tl.float32)
        at = grads + token * WIDTH
        grad = tl.load(at, inside, other=0).to(tl.float32)
        for copy in tl.static_range(1, REPEAT):
            grad += tl.load(at + copy * zero.shape[1], inside, other=0).to(tl.float32)
        position = tl.load(positions + token, inside, other=0)
        x1, x2, x3 = tl.where(position > 0, x1, 0), tl.where(position > 0, x2, 0), tl.where(position > 0, x3, 0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        opened = _sigmoid(mixed)
        if UNIT:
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
        x1, x2, x3 = x0, x1, x2
    tl.store(partials, tl.join(tl.join(dw3, dw1), tl.join(dw2, dw0)).reshape(partials.shape))
