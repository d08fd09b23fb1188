"""Grouped GEMMs: each row is multiplied by its expert's matrix, in one launch, and is read and written in place.

An operand may have one row for each token where the GEMM has `top_k`. GEMM row i then reads its row i // top_k.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton import cards
from megaplug_fast.kernels.triton.schedule import TILE_ROWS, Schedule
from megaplug_fast.kernels.triton.sizes import cdiv, rank_tile

_GEMM_TILES = {"BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4}
_FP8_GEMM_TILES = {"BLOCK_N": 256, "BLOCK_K": 128, "num_warps": 8, "num_stages": 4}
_WGRAD_TILES = {"BLOCK_N": 128, "BLOCK_K": 128, "BLOCK_M": 64, "num_warps": 4, "num_stages": 3}
# In FP32, the tiles above would not fit into shared memory.
_FP32_TILES = {"BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 8, "num_stages": 2}
# Those GEMM tiles take 192 KiB on Hopper. Ampere, Ada and sm_120 buffer one stage less: 144 KiB, or 96 at this width.
_SMALL_CARD_GEMM_TILES = {"BLOCK_N": 128}


class MatrixTable(NamedTuple):
    """Matrices of one shape at separate addresses, since Megatron keeps a parameter for each expert.

    A kernel finds matrix i at `offsets[i] * unit` elements from the start of `first`.
    """

    first: Tensor
    offsets: Tensor | None
    """This is None for a single matrix."""
    unit: int
    scales: Tensor | None
    """If the matrices are in FP8, this holds the factor that dequantizes each."""

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor], scales: Tensor | None = None) -> Self:
        first = tensors[0]
        offsets = [(tensor.data_ptr() - first.data_ptr()) // first.element_size() for tensor in tensors]
        # A unit of 16 tells the compiler that every matrix is aligned, so that it vectorizes the loads.
        unit = 1 if any(offset % 16 for offset in offsets) else 16
        offsets_in_units = torch.tensor([offset // unit for offset in offsets], device=first.device)
        return cls(first.detach(), offsets_in_units, unit, scales)

    @classmethod
    def single(cls, matrix: Tensor, scale: Tensor | None = None) -> Self:
        return cls(matrix, None, 1, scale)

    @classmethod
    def from_stack(cls, stack: Tensor, scales: Tensor | None) -> Self:
        """`stack` is [matrices, height, width], or a single [height, width]."""
        if stack.dim() == 2:
            return cls.single(stack, scales)
        return cls(stack[0], torch.arange(len(stack), device=stack.device), stack.stride(0), scales)

    @property
    def num_matrices(self) -> int:
        return 1 if self.offsets is None else len(self.offsets)


def grouped_gemm(
    x: Tensor, top_k: int, table: MatrixTable, transposed: bool, schedule: Schedule, lora_activation: Tensor | None,
    lora_weight: Tensor | None, bias: Tensor | None = None, fp8: tuple[Tensor, torch.dtype] | None = None,
) -> Tensor:  # fmt: skip
    """Multiply each row by its expert's matrix, or by that matrix `transposed`, and add lora_activation @ lora_weight.

    `x` is [rows / top_k, K], `lora_activation` is [rows, rank], `lora_weight` is a strided [rank, N], and the result is
    [rows, N]. `bias` is [experts, N]. If `x` is in FP8, `fp8` holds its scale and the result's dtype.
    """
    width = table.first.size(0 if transposed else 1)
    rank = 0 if lora_activation is None else lora_activation.size(1)
    scale, dtype = fp8 or (None, x.dtype)
    y = x.new_empty(schedule.num_rows, width, dtype=dtype)
    tiles = _gemm_tiles(x, dtype)
    lora_strides = (0, 0) if lora_weight is None else lora_weight.stride()
    sizes = (top_k, width, x.size(1), transposed, rank, rank_tile(rank), *lora_strides, TILE_ROWS)
    grid = (len(schedule.tiles) * cdiv(width, tiles["BLOCK_N"]),)
    tensors = (x, scale, lora_activation, lora_weight, bias, y, schedule.order, schedule.tiles)
    _gemm[grid](*tensors, *table, *sizes, **tiles)
    return y


def _gemm_tiles(x: Tensor, output_dtype: torch.dtype) -> dict[str, int]:
    if output_dtype == torch.float32:
        return _FP32_TILES
    is_fp8 = x.element_size() == 1
    tiles = _FP8_GEMM_TILES if is_fp8 and x.size(1) % _FP8_GEMM_TILES["BLOCK_K"] == 0 else _GEMM_TILES
    return tiles | _SMALL_CARD_GEMM_TILES if cards.card_of(x.device).has_little_shared_memory else tiles


def add_grouped_wgrad(
    main_grads: MatrixTable, grad: Tensor, x: Tensor, grad_top_k: int, x_top_k: int, schedule: Schedule
) -> None:
    """Add grad.T @ x over each expert's rows to that expert's matrix in `main_grads`.

    `grad` is [rows / grad_top_k, out features], and `x` is [rows / x_top_k, in features].
    """
    first, offsets, unit, _ = main_grads
    out_features, in_features = first.shape
    tiles = _WGRAD_TILES | _FP32_TILES if x.dtype == torch.float32 else _WGRAD_TILES
    grid = (cdiv(in_features, tiles["BLOCK_K"]), cdiv(out_features, tiles["BLOCK_N"]), main_grads.num_matrices)
    sizes = (grad_top_k, x_top_k, out_features, in_features)
    # Before Hopper, an atomic addition in BF16 is a loop of compare-and-swap.
    is_atomic = first.dtype == torch.float32 or cards.card_of(x.device).capability >= (9, 0)
    _wgrad[grid](grad, x, schedule.order, schedule.bounds, first, offsets, unit, *sizes, is_atomic, **tiles)


@triton.jit
def _sorted_rows(order: tl.tensor, start: tl.tensor, end: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return the rows at COUNT sorted indices from `start` on. Indices from `end` on repeat the last row."""
    rows = tl.minimum(start + tl.arange(0, COUNT), end - 1)
    if order is not None:
        rows = tl.load(order + rows)
    return rows.to(tl.int32)


@triton.jit
def _gemm(
    inputs: tl.tensor, scale: tl.tensor, lora_activations: tl.tensor, lora_weight: tl.tensor, biases: tl.tensor,
    outputs: tl.tensor, order: tl.tensor, tiles: tl.tensor, first: tl.tensor, offsets: tl.tensor, UNIT: tl.constexpr,
    scales: tl.tensor, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr, BLOCK_RANK: tl.constexpr, RANK_STRIDE: tl.constexpr, N_STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    tiles_per_row = tl.cdiv(N, BLOCK_N)
    tile = tiles + tl.program_id(0) // tiles_per_row * 4
    expert = tl.load(tile)
    start = tl.load(tile + 1)
    end = tl.load(tile + 2)
    if start < end:
        rows = _sorted_rows(order, start, end, BLOCK_M)
        k = tl.arange(0, BLOCK_K)
        n = tl.program_id(0) % tiles_per_row * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        a_pointers = inputs + (rows // TOP_K).to(tl.int64)[:, None] * K + k[None, :]
        b_pointers = (
            first + tl.load(offsets + expert) * UNIT + (k[:, None] + n * K if TRANSPOSED else k[:, None] * N + n)
        )
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        rows = rows.to(tl.int64)[:, None]
        for k_start in range(0, K, BLOCK_K):
            if K % BLOCK_K == 0:
                a = tl.load(a_pointers)
                b = tl.load(b_pointers, n < N, other=0.0)
            else:
                a = tl.load(a_pointers, k[None, :] < K - k_start, other=0.0)
                b = tl.load(b_pointers, (k[:, None] < K - k_start) & (n < N), other=0.0)
            # Weights that are stored in FP8 are converted here, unless the input is in FP8 too.
            if scale is None:
                b = b.to(a.dtype)
            acc = tl.dot(a, b, acc, input_precision="ieee")
            a_pointers = a_pointers + BLOCK_K
            b_pointers = b_pointers + (BLOCK_K if TRANSPOSED else BLOCK_K * N)
        if scale is not None:
            acc *= tl.load(scale) * tl.load(scales + expert)
        elif scales is not None:
            acc *= tl.load(scales + expert)
        if lora_activations is not None:
            # Where K is one block, its operands stay in shared memory, and four stages would not fit beside them.
            for first_rank in tl.range(0, RANK, BLOCK_RANK, num_stages=2):
                r = first_rank + tl.arange(0, BLOCK_RANK)
                lora_left = tl.load(lora_activations + rows * RANK + r[None, :], r[None, :] < RANK, other=0)
                mask = (r[:, None] < RANK) & (n < N)
                lora_right = tl.load(lora_weight + r[:, None] * RANK_STRIDE + n * N_STRIDE, mask, other=0)
                acc = tl.dot(lora_left, lora_right, acc, input_precision="ieee")
        if biases is not None:
            acc += tl.load(biases + expert * N + n, n < N, other=0).to(tl.float32)
        tl.store(outputs + rows * N + n, acc, (tl.arange(0, BLOCK_M)[:, None] < end - start) & (n < N))


@triton.jit
def _wgrad(
    grads: tl.tensor, inputs: tl.tensor, order: tl.tensor, bounds: tl.tensor, first: tl.tensor, offsets: tl.tensor,
    UNIT: tl.constexpr, GRAD_TOP_K: tl.constexpr, TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ATOMIC: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    if start < end:
        n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
        k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
        acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        next_rows = _sorted_rows(order, start, end, BLOCK_M)
        for m_start in range(start, end, BLOCK_M):
            # The rows are looked up one iteration ahead, so that the loads of the operands do not wait for them.
            rows = next_rows[:, None]
            next_rows = _sorted_rows(order, m_start + BLOCK_M, end, BLOCK_M)
            mask = tl.arange(0, BLOCK_M)[:, None] < end - m_start
            grad = tl.load(grads + (rows // GRAD_TOP_K).to(tl.int64) * N + n[None, :], mask & (n[None, :] < N), other=0)
            x = tl.load(inputs + (rows // TOP_K).to(tl.int64) * K + k[None, :], mask & (k[None, :] < K), other=0)
            acc = tl.dot(grad.T, x, acc, input_precision="ieee")
        pointers = first + tl.load(offsets + expert) * UNIT + (n[:, None] * K + k[None, :])
        is_inside = (n[:, None] < N) & (k[None, :] < K)
        # No other program adds here. The atomic only spares the registers that the old values would take.
        if ATOMIC:
            tl.atomic_add(pointers, acc.to(first.dtype.element_ty), is_inside, sem="relaxed")
        else:
            tl.store(pointers, tl.load(pointers, is_inside) + acc.to(first.dtype.element_ty), is_inside)
