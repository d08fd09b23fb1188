"""The host's protocol `SoftmaxKernels`, with one pass over the logits each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

_BLOCK = 8192


def softmax_sums(logits: Tensor, temperature: float) -> Tensor:
    tokens, width = logits.shape
    sums = logits.new_empty(tokens, 3, dtype=torch.float32)
    _sums[(tokens,)](logits.contiguous(), sums, 1 / temperature, WIDTH=width, BLOCK=_BLOCK, num_warps=16)
    return sums


def softmax_gradient(logits: Tensor, temperature: float, terms: Tensor, columns: Tensor, additions: Tensor) -> Tensor:
    tokens, width = logits.shape
    grad = logits.detach().contiguous()
    inputs = (each.contiguous() for each in (terms, columns, additions))
    grid = (tokens, cdiv(width, _BLOCK))
    _gradient[grid](grad, *inputs, 1 / temperature, columns.size(1), WIDTH=width, BLOCK=_BLOCK, num_warps=8)
    return grad


@triton.jit
def _sums(logits: tl.tensor, sums: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    # Each group of eight columns keeps sums of its own, so that the threads reduce only once, at the end. The lowest
    # value is finite, since a product of infinity and zero would be NaN.
    largest = tl.full((BLOCK // 8,), -1e20, tl.float32)
    total = tl.zeros((BLOCK // 8,), tl.float32)
    weighted = tl.zeros((BLOCK // 8,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        is_inside = first + columns < WIDTH
        x = tl.where(is_inside, tl.load(row + first + columns, is_inside, other=0).to(tl.float32), -1e20)
        new_largest = tl.maximum(largest, tl.max(x, 1))
        total, weighted = _shifted_sums(total, weighted, (largest - new_largest) * scale)
        shifted = (x - new_largest[:, None]) * scale
        exponentials = tl.exp(shifted)
        total += tl.sum(exponentials, 1)
        weighted += tl.sum(shifted * exponentials, 1)
        largest = new_largest
    row_largest = tl.max(largest, 0)
    total, weighted = _shifted_sums(total, weighted, (largest - row_largest) * scale)
    results = sums + tl.program_id(0) * 3
    tl.store(results, row_largest)
    tl.store(results + 1, tl.sum(total, 0))
    tl.store(results + 2, tl.sum(weighted, 0))


@triton.jit
def _shifted_sums(total: tl.tensor, weighted: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Given the sums of exp(s) and of s exp(s), return them for s + shift."""
    factor = tl.exp(shift)
    return total * factor, (weighted + shift * total) * factor


@triton.jit(do_not_specialize=["count"])
def _gradient(
    logits: tl.tensor, terms: tl.tensor, chosen_columns: tl.tensor, additions: tl.tensor, scale: tl.tensor,
    count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.load(terms + row * 3)
    factor = tl.load(terms + row * 3 + 1)
    slope = tl.load(terms + row * 3 + 2)
    x = tl.load(logits + row * WIDTH + columns, columns < WIDTH, other=0).to(tl.float32)
    shifted = tl.where(columns < WIDTH, (x - largest) * scale, 0)
    grad = tl.exp(shifted) * (factor + slope * shifted)
    for index in range(count):
        column = tl.load(chosen_columns + row * count + index).to(tl.int32)
        if column // BLOCK == tl.program_id(1):
            grad += tl.where(columns == column, tl.load(additions + row * count + index), 0)
    tl.store(logits + row * WIDTH + columns, grad, columns < WIDTH)
