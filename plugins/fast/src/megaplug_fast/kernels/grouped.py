"""One linear layer for each expert, in one launch, with the counts on the device."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.gradients import already_added
from megaplug_fast.kernels.routing import TILE, Route

PRODUCT = {"BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4}
GRADIENT = {"BLOCK_N": 128, "BLOCK_K": 256, "BLOCK_M": 64, "num_warps": 8, "num_stages": 4}
_IN_FP32 = {"BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 8, "num_stages": 2}  # the others would not fit shared memory


def grouped_linear(x: Tensor, weights: Sequence[Tensor], route: Route) -> Tensor:
    return _Grouped.apply(x, route.bounds, route.tile_experts, *weights)


def _table(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, int]:
    """Core keeps a parameter for each expert. A kernel finds them as the first, plus an offset times a unit."""
    first = tensors[0]
    offsets = tuple((tensor.data_ptr() - first.data_ptr()) // first.element_size() for tensor in tensors)
    return first, *_upload(offsets, first.device)


@lru_cache(maxsize=4096)
def _upload(offsets: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    unit = 1 if any(offset % 16 for offset in offsets) else 16  # which tells the compiler that wide loads are safe
    return torch.tensor([offset // unit for offset in offsets], device=device), unit


def _multiply(x: Tensor, weights: Sequence[Tensor], tile_experts: Tensor, transposed: bool) -> Tensor:
    outputs, inputs = weights[0].shape
    width, strides = (outputs, (1, inputs)) if transposed else (inputs, (inputs, 1))
    y, tiles = x.new_empty(len(x), width), PRODUCT | (_IN_FP32 if x.dtype == torch.float32 else {})
    grid = (triton.cdiv(width, tiles["BLOCK_N"]), len(tile_experts))
    _product[grid](x, tile_experts, y, *_table(weights), len(weights), width, x.size(1), *strides, TILE, **tiles)
    return y


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bounds: Tensor, tile_experts: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, bounds, tile_experts)
        ctx.weights = weights
        return _multiply(x, weights, tile_experts, transposed=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, bounds, tile_experts), weights = ctx.saved_tensors, ctx.weights
        grad_x = _multiply(grad := grad.contiguous(), weights, tile_experts, transposed=False)
        if weights[0].requires_grad:
            (outputs, inputs), tiles = weights[0].shape, GRADIENT | (_IN_FP32 if x.dtype == torch.float32 else {})
            grid = (triton.cdiv(inputs, tiles["BLOCK_K"]), triton.cdiv(outputs, tiles["BLOCK_N"]), len(weights))
            totals = _table([weight.main_grad for weight in weights])
            _add_gradients[grid](grad, x, bounds, *totals, outputs, inputs, **tiles)
        return grad_x, None, None, *map(already_added, weights)


@triton.jit
def _product(
    inputs: tl.tensor, tile_experts: tl.tensor, outputs: tl.tensor, first: tl.tensor, offsets: tl.tensor,
    UNIT: tl.constexpr, EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.load(tile_experts + tl.program_id(1))
    if expert < EXPERTS:
        row = tl.program_id(1).to(tl.int64) * BLOCK_M
        m, n = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        k = tl.arange(0, BLOCK_K)
        left = inputs + row * K + (m * K + k[None, :])
        right = first + tl.load(offsets + expert) * UNIT + (k[:, None] * K_STRIDE + n * N_STRIDE)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for done in range(0, K, BLOCK_K):
            if K % BLOCK_K == 0:
                a, b = tl.load(left), tl.load(right, n < N, other=0)
            else:
                a = tl.load(left, k[None, :] < K - done, other=0)
                b = tl.load(right, (k[:, None] < K - done) & (n < N), other=0)
            total = tl.dot(a, b, total, input_precision="ieee")
            left, right = left + BLOCK_K, right + BLOCK_K * K_STRIDE
        tl.store(outputs + row * N + (m * N + n), total, n < N)


@triton.jit
def _add_gradients(
    grads: tl.tensor, inputs: tl.tensor, bounds: tl.tensor, first: tl.tensor, offsets: tl.tensor, UNIT: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k, m = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_M)
    left, right = grads + start * N + (m[None, :] * N + n), inputs + start * K + (m[:, None] * K + k)
    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for _ in range(0, (end - start).to(tl.int32), BLOCK_M):
        total = tl.dot(tl.load(left, n < N, other=0), tl.load(right, k < K, other=0), total, input_precision="ieee")
        left, right = left + BLOCK_M * N, right + BLOCK_M * K
    at, inside = first + tl.load(offsets + expert) * UNIT + (n * K + k), (n < N) & (k < K)
    # No other program adds here. An atomic only spares the registers that the old values would take.
    tl.atomic_add(at, total.to(first.dtype.element_ty), inside, sem="relaxed")
