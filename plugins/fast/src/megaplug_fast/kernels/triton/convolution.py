"""The causal convolution of width four and its SiLU, fused with GDN's L2 norms or with Mamba's bias.

A program loops over tokens with the last three inputs in registers, and zeroes those where a sample starts.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

# One program takes BLOCK_HEADS heads and SPAN tokens, and loads STAGES tokens ahead.
_FORWARD = {"BLOCK_HEADS": 2, "SPAN": 16, "STAGES": 8, "num_warps": 1}
_BACKWARD = {"BLOCK_HEADS": 2, "SPAN": 96, "STAGES": 6, "num_warps": 1}


def convolve(x: Tensor, weight: Tensor, positions: Tensor, key_heads: int) -> list[Tensor]:
    """Return GDN's query, key and value, each [tokens, value heads, head dim].

    `x` is [tokens, 2 * key heads + value heads, head dim], and `weight` is [channels, 1, 4]. Queries and keys are
    L2-normed, and repeated to as many heads as the values have.
    """
    outputs = [x.new_empty(len(x), x.size(1) - 2 * key_heads, x.size(2)) for _ in range(3)]
    _launch(x, key_heads, _FORWARD, weight, None, positions, *outputs, None, None, None)
    return outputs


def convolve_backward(
    x: Tensor, weight: Tensor, positions: Tensor, key_heads: int, grads: Sequence[Tensor], grad_x: Tensor
) -> Tensor | None:
    """Fill `grad_x`, which has the strides of `x`. Return the weight's partial gradients, unless it is frozen."""
    partials = _new_partials(x, weight)
    _launch(x, key_heads, _BACKWARD, weight, None, positions, *grads, grad_x, partials, None)
    return partials


def convolve_channels(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """Run Mamba's convolution. `x` is a strided [tokens, channels], and the result a contiguous one."""
    output = x.new_empty(x.shape)
    _launch(_as_heads(x), 0, _FORWARD, weight, bias, positions, None, None, output, None, None, None)
    return output


def convolve_channels_backward(
    x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor, grad: Tensor, grad_x: Tensor
) -> list[Tensor | None]:
    """Fill `grad_x`, which has the strides of `x`. Return the partial gradients of the weight and the bias."""
    partials = [_new_partials(x, weight), _new_partials(x, bias)]
    _launch(_as_heads(x), 0, _BACKWARD, weight, bias, positions, None, None, grad, grad_x, *partials)
    return partials


def _as_heads(x: Tensor) -> Tensor:
    """View Mamba's channels as value heads, which the kernel does not norm."""
    return x.unflatten(1, (-1, math.gcd(128, x.size(1))))


def _new_partials(x: Tensor, parameter: Tensor) -> Tensor | None:
    if not parameter.requires_grad:
        return None
    return parameter.new_empty(cdiv(len(x), _BACKWARD["SPAN"]), *parameter.shape, dtype=torch.float32)


def _launch(x: Tensor, key_heads: int, tiles: dict[str, int], *tensors: Tensor | None) -> None:
    """`tensors` are the kernel's arguments from `weight` to `grad_bias`."""
    tokens, heads, head_dim = x.shape
    # A program's heads must be all queries, all keys or all values.
    block_heads = math.gcd(tiles["BLOCK_HEADS"], key_heads, heads)
    sizes = {"STRIDE": x.stride(0), "KEY_HEADS": key_heads, "VALUE_HEADS": heads - 2 * key_heads, "HEAD_DIM": head_dim}
    options = sizes | tiles | {"BLOCK_HEADS": block_heads}
    # A grid's second axis has at most 65,535 programs, which is too few spans for a row of a million tokens.
    _convolution[(heads // block_heads * cdiv(tokens, tiles["SPAN"]),)](x, *tensors, tokens, **options)


@triton.jit(do_not_specialize=["tokens"])
def _convolution(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, grad_inputs: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor, tokens: tl.tensor,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """This is the forward pass if `grad_inputs` is None. Otherwise `queries`, `keys` and `values` are gradients."""
    HEAD_BLOCKS: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) // BLOCK_HEADS
    head = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS
    span_index = tl.program_id(0) // HEAD_BLOCKS
    first = span_index * SPAN
    heads = head + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, HEAD_DIM)[None, :]
    channels = heads * HEAD_DIM + columns
    position = tl.load(positions + first)
    first_input = inputs + first.to(tl.int64) * STRIDE + channels
    w = weight + channels * 4
    # These are the four weights and the three inputs before the first token, each ordered by how many tokens back it
    # looks.
    registers = (
        tl.load(w + 3).to(tl.float32),
        tl.load(w + 2).to(tl.float32),
        tl.load(w + 1).to(tl.float32),
        tl.load(w).to(tl.float32),
        tl.load(first_input - STRIDE, position >= 1, other=0).to(tl.float32),
        tl.load(first_input - 2 * STRIDE, position >= 2, other=0).to(tl.float32),
        tl.load(first_input - 3 * STRIDE, position >= 3, other=0).to(tl.float32),
    )
    span = (inputs + channels, positions, first, tokens)
    v_out = values + channels - 2 * KEY_HEADS * HEAD_DIM
    b = None if bias is None else tl.load(bias + channels).to(tl.float32)
    partial_offsets = span_index.to(tl.int64) * ((2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM) + channels
    grad_x = None if grad_inputs is None else grad_inputs + channels
    grad_w = None if grad_weight is None else grad_weight + partial_offsets[:, :, None] * 4 + tl.arange(0, 4)
    grad_b = None if grad_bias is None else grad_bias + partial_offsets
    if KEY_HEADS > 0:
        if head < 2 * KEY_HEADS:
            qk_out = (
                (queries if head < KEY_HEADS else keys)
                + heads % KEY_HEADS * (VALUE_HEADS // KEY_HEADS * HEAD_DIM)
                + columns
            )
            _forward_or_backward(
                span,
                registers,
                b,
                qk_out,
                grad_x,
                grad_w,
                grad_b,
                STRIDE,
                VALUE_HEADS * HEAD_DIM,
                VALUE_HEADS // KEY_HEADS,
                SPAN,
                STAGES,
            )
        else:
            _forward_or_backward(
                span, registers, b, v_out, grad_x, grad_w, grad_b, STRIDE, VALUE_HEADS * HEAD_DIM, 0, SPAN, STAGES
            )
    else:
        _forward_or_backward(
            span, registers, b, v_out, grad_x, grad_w, grad_b, STRIDE, VALUE_HEADS * HEAD_DIM, 0, SPAN, STAGES
        )


@triton.jit
def _forward_or_backward(
    span: tl.tensor, registers: tl.tensor, bias: tl.tensor, heads: tl.tensor, grad_inputs: tl.tensor,
    grad_weight: tl.tensor, grad_bias: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, L2_COPIES: tl.constexpr,
    SPAN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`L2_COPIES` is how many L2-normed copies of each head there are, or 0 for one copy without the norm."""
    if grad_inputs is None:
        _forward(span, registers, bias, heads, STRIDE, WIDTH, L2_COPIES, SPAN, STAGES)
    else:
        _backward(
            span, registers, bias, heads, grad_inputs, grad_weight, grad_bias, STRIDE, WIDTH, L2_COPIES, SPAN, STAGES
        )


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Avoid the division in Triton's own sigmoid. This loses only the last few bits of FP32."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _forward(
    span: tl.tensor, registers: tl.tensor, bias: tl.tensor, outputs: tl.tensor, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, L2_COPIES: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    inputs, positions, first, tokens = span
    w0, w1, w2, w3, x1, x2, x3 = registers
    for step in tl.range(0, SPAN, num_stages=STAGES):
        token = (first + step).to(tl.int64)
        mask = token < tokens
        # x0 is this token's input, and x1 to x3 are those one to three tokens back.
        x0 = tl.load(inputs + token * STRIDE, mask, other=0).to(tl.float32)
        continues = tl.load(positions + token, mask, other=0) > 0
        x1 = tl.where(continues, x1, 0)
        x2 = tl.where(continues, x2, 0)
        x3 = tl.where(continues, x3, 0)
        conv = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        if bias is not None:
            conv += bias
        y = conv * _sigmoid(conv)
        if L2_COPIES > 0:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
        for copy in tl.static_range(L2_COPIES if L2_COPIES > 0 else 1):
            tl.store(outputs + (token * WIDTH + copy * y.shape[1]), y, mask)
        x3 = x2
        x2 = x1
        x1 = x0


@triton.jit
def _backward(
    span: tl.tensor, registers: tl.tensor, bias: tl.tensor, grads: tl.tensor, grad_inputs: tl.tensor,
    grad_weight: tl.tensor, grad_bias: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, L2_COPIES: tl.constexpr,
    SPAN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    inputs, positions, first, tokens = span
    w0, w1, w2, w3, x1, x2, x3 = registers
    zero = tl.zeros_like(w0)
    db = zero
    dw0 = zero
    dw1 = zero
    dw2 = zero
    dw3 = zero
    dx1 = zero
    dx2 = zero
    dx3 = zero
    # An input's gradient is complete three tokens later, so the loop goes that far into the next program's span.
    for step in tl.range(0, SPAN + 3, num_stages=STAGES):
        token = (first + step).to(tl.int64)
        mask = token < tokens
        x0 = tl.load(inputs + token * STRIDE, mask, other=0).to(tl.float32)
        pointers = grads + token * WIDTH
        grad = tl.load(pointers, mask, other=0).to(tl.float32)
        for copy in tl.static_range(1, L2_COPIES):
            grad += tl.load(pointers + copy * zero.shape[1], mask, other=0).to(tl.float32)
        position = tl.load(positions + token, mask, other=0)
        x1 = tl.where(position > 0, x1, 0)
        x2 = tl.where(position > 0, x2, 0)
        x3 = tl.where(position > 0, x3, 0)
        conv = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        if bias is not None:
            conv += bias
        sigmoid = _sigmoid(conv)
        if L2_COPIES > 0:
            y = conv * sigmoid
            scale = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6)
            grad = (grad - y * (tl.sum(grad * y, 1, keep_dims=True) * scale * scale)) * scale
        grad *= sigmoid * (1 + conv * (1 - sigmoid))
        grad_x3 = tl.where(position >= 3, dx3 + w3 * grad, dx3)
        tl.store(grad_inputs + (token - 3) * STRIDE, grad_x3, (step >= 3) & (token - 3 < tokens))
        dx3 = tl.where(position >= 2, dx2 + w2 * grad, dx2)
        dx2 = tl.where(position >= 1, dx1 + w1 * grad, dx1)
        dx1 = w0 * grad
        # Those three tokens' gradients of the weights belong to the next program.
        grad = tl.where(step < SPAN, grad, 0)
        dw0 = dw0 + grad * x0
        dw1 = dw1 + grad * x1
        dw2 = dw2 + grad * x2
        dw3 = dw3 + grad * x3
        x3 = x2
        x2 = x1
        x1 = x0
        db = db + grad
    if grad_weight is not None:
        tl.store(grad_weight, tl.join(tl.join(dw3, dw1), tl.join(dw2, dw0)).reshape(grad_weight.shape))
    if grad_bias is not None:
        tl.store(grad_bias, db)
