"""The two passes of cross entropy over one rank's share of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

_BLOCK = 8192


def log_sum_exp(logits: Tensor) -> Tensor:
    result = logits.new_empty(len(logits), dtype=torch.float32)
    _log_sum_exp[(len(logits),)](logits, result, WIDTH=logits.size(1), BLOCK=_BLOCK, num_warps=16)
    return result


def overwrite_with_gradient(logits: Tensor, normalizers: Tensor, targets: Tensor, scales: Tensor) -> None:
    """Each row becomes its scale times (softmax - one-hot). A target may lie outside this share."""
    grid = (len(logits), cdiv(logits.size(1), _BLOCK))
    _gradient[grid](logits, normalizers, targets, scales, WIDTH=logits.size(1), BLOCK=_BLOCK, num_warps=8)


@triton.jit
def _log_sum_exp(logits: tl.tensor, results: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    # Each group of eight keeps a maximum of its own, so that threads meet only once, at the end.
    row = logits + tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    peak, total = tl.full((BLOCK // 8,), -1e30, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        x = tl.load(row + first + columns, first + columns < WIDTH, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)
        peak = higher
    highest = tl.max(peak, 0)
    tl.store(results + tl.program_id(0), highest + tl.log(tl.sum(total * tl.exp(peak - highest), 0)))


@triton.jit(do_not_specialize_on_alignment=["scales"])  # a slice, which would compile anew at some later step
def _gradient(
    logits: tl.tensor, normalizers: tl.tensor, targets: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + row.to(tl.int64) * WIDTH + columns
    probability = tl.exp(tl.load(at, columns < WIDTH, other=0).to(tl.float32) - tl.load(normalizers + row))
    error = tl.where(columns == tl.load(targets + row).to(tl.int32), probability - 1, probability)
    tl.store(at, error * tl.load(scales + row), columns < WIDTH)
