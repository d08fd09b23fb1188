"""An MLP's activation, fused with the two LoRA GEMMs next to them: fc1's `lora_b` and fc2's `lora_a`.

Each row may also be multiplied by a factor, such as a router's probability. The backward pass needs only the
activation's input, and can recompute its output on the way.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.activations import ActivationFunction
from megaplug_fast.kernels.triton import cards
from megaplug_fast.kernels.triton.sizes import cdiv, next_power_of_2

# A tile has ROWS rows and BLOCK columns. One program loops over SPAN columns, loading STAGES tiles ahead.
_LORA_FORWARD_TILES = {"ROWS": 64, "BLOCK": 64, "SPAN": 1024, "num_warps": 4, "STAGES": 3}
_LORA_BACKWARD_TILES = {"ROWS": 16, "BLOCK": 128, "SPAN": 2048, "num_warps": 4, "STAGES": 3}

_SHARED_BYTES = {16: 61_440, 32: 83_968, 64: 135_168}
"""The most shared memory that those tiles take in BF16 on any card, by the adapters' padded rank. They hold the whole
rank, and at 128 they would fit no GPU."""


def can_fuse_lora(rank: int, x: Tensor) -> bool:
    """Say whether the kernels can include adapters of that rank, for tensors of the dtype and on the device of `x`.

    A rank that does not divide by 8 allows no loads of 16 bytes, and the kernels would spill registers.
    """
    needed = _SHARED_BYTES.get(max(16, next_power_of_2(rank)))
    if needed is None or rank % 8:
        return False
    return needed * x.element_size() // 2 <= cards.card_of(x.device).shared_bytes


class Activation(NamedTuple):
    """Computes y = probs * activation(x + lora1 @ lora1_b.T), and fc2's LoRA activation, lora2 = y @ lora2_a.T.

    Sums along a row are returned as FP32 partials, one for each program along it. Add them up over dimension 0.
    """

    x: Tensor
    """fc1's output: [rows, 2 * width] with the gate first if the function is gated, and otherwise [rows, width]."""
    function: ActivationFunction
    probs: Tensor | None = None
    """A factor for each row."""
    lora1: Tensor | None = None
    """fc1's LoRA activation, [rows, rank]."""
    lora1_b: Tensor | None = None
    lora2_a: Tensor | None = None
    returns_amax: bool = False
    """Whether each pass also returns partial maxima of its result's magnitudes, for casting that result to FP8."""

    def forward(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return y as [rows, width], the partials of lora2, and the amax of y."""
        grid, sizes = self._launch_config(_LORA_FORWARD_TILES)
        y = self.x.new_empty(len(self.x), sizes["WIDTH"])
        lora2 = None if self.lora2_a is None else self._new_partials(grid, sizes["RANK"])
        amax = self._new_amax(grid)
        _forward[grid](self.x, self.probs, self.lora1, self.lora1_b, self.lora2_a, y, lora2, amax, len(self.x), **sizes)
        return y, lora2, amax

    def backward(
        self, grad: Tensor, grad_lora2: Tensor | None, recompute: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Return the gradient of `x`, the partial gradients of `lora1` and of `probs`, and the amax of the first.

        The gradient of y is grad + grad_lora2 @ lora2_a. With `recompute`, `grad` is overwritten with y.
        """
        grid, sizes = self._launch_config(_LORA_BACKWARD_TILES)
        grad_x = torch.empty_like(self.x)
        amax = self._new_amax(grid)
        grad_lora1 = None if self.lora1 is None else self._new_partials(grid, sizes["RANK"])
        grad_probs = None if self.probs is None else self._new_partials(grid)
        inputs = (self.x, self.probs, self.lora1, self.lora1_b, self.lora2_a, grad, grad_lora2)
        _backward[grid](*inputs, grad_x, grad_lora1, grad_probs, amax, len(self.x), RECOMPUTE=recompute, **sizes)
        return grad_x, grad_lora1, grad_probs, amax

    def _new_amax(self, grid: tuple[int, int]) -> Tensor | None:
        return self.x.new_empty(grid, dtype=torch.float32) if self.returns_amax else None

    def _new_partials(self, grid: tuple[int, int], *shape: int) -> Tensor:
        return self.x.new_empty(grid[1], len(self.x), *shape, dtype=torch.float32)

    def _launch_config(self, lora_tiles: dict[str, int]) -> tuple[tuple[int, int], dict[str, Any]]:
        width = self.x.size(1) // 2 if self.function.gated else self.x.size(1)
        rank = 0
        if self.lora1_b is not None:
            rank = self.lora1_b.size(1)
        elif self.lora2_a is not None:
            rank = len(self.lora2_a)
        block = min(512, next_power_of_2(width))
        tiles = lora_tiles if rank else {"ROWS": 2048 // block, "BLOCK": block, "SPAN": width, "STAGES": 1}
        sizes = {"WIDTH": width, "RANK": rank, "BLOCK_RANK": max(16, next_power_of_2(rank))}
        function = {name.upper(): value for name, value in self.function._asdict().items()}
        grid = (cdiv(len(self.x), tiles["ROWS"]), cdiv(width, tiles["SPAN"]))
        return grid, sizes | function | tiles


@triton.jit
def _load_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    mask = (rows[:, None] < height) & (columns[None, :] < WIDTH)
    return tl.load(matrix + rows[:, None] * WIDTH + columns[None, :], mask, other=0)


@triton.jit
def _add_dot(x: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, x, input_precision="ieee")


@triton.jit
def _clamp(gate: tl.tensor, value: tl.tensor, CLAMP: tl.constexpr) -> tl.tensor:
    """Unlike `tl.minimum`, this keeps a NaN, so that the run notices it."""
    value = tl.where(value > CLAMP, CLAMP, tl.where(value < -CLAMP, -CLAMP, value))
    return tl.where(gate > CLAMP, CLAMP, gate), value


@triton.jit
def _sigmoid_of_cubic(x: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr) -> tl.tensor:
    """Return sigmoid(LINEAR * x + CUBIC * x**3), and the derivative of that argument."""
    if CUBIC == 0:
        return tl.sigmoid(LINEAR * x), LINEAR
    else:
        return tl.sigmoid(x * (LINEAR + CUBIC * x * x)), LINEAR + 3 * CUBIC * x * x


@triton.jit
def _store_amax(amaxes: tl.tensor, amax: tl.tensor) -> None:
    if amaxes is not None:
        tl.store(amaxes + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(amax))


@triton.jit(do_not_specialize=["num_rows"])
def _forward(
    inputs: tl.tensor, probs: tl.tensor, lora1s: tl.tensor, lora1_b: tl.tensor, lora2_a: tl.tensor, outputs: tl.tensor,
    lora2s: tl.tensor, amaxes: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr,
    RANK: tl.constexpr, BLOCK_RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
    STAGES: tl.constexpr, LINEAR: tl.constexpr, CUBIC: tl.constexpr, CLAMP: tl.constexpr, OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    amax = tl.zeros((ROWS, BLOCK), tl.float32)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    ranks = tl.arange(0, BLOCK_RANK)
    lora2 = tl.zeros((ROWS, BLOCK_RANK), tl.float32)
    start = tl.program_id(1) * SPAN
    if lora1s is not None:
        lora1 = _load_tile(lora1s, rows, ranks, num_rows, RANK)
    if probs is not None:
        prob = tl.load(probs + rows, rows < num_rows, other=0).to(tl.float32)[:, None]
    for step in tl.range(0, tl.minimum(SPAN, WIDTH - start), BLOCK, num_stages=STAGES):
        columns = start + step + tl.arange(0, BLOCK)
        offsets = rows[:, None] * (WIDTH + WIDTH * GATED) + columns[None, :]
        mask = (rows[:, None] < num_rows) & (columns[None, :] < WIDTH)
        x = tl.load(inputs + offsets, mask, other=0).to(tl.float32)
        if lora1s is not None:
            x = _add_dot(x, lora1, _load_tile(lora1_b, columns, ranks, WIDTH, RANK).T)
        if GATED:
            value = tl.load(inputs + offsets + WIDTH, mask, other=0).to(tl.float32)
            if lora1s is not None:
                value = _add_dot(value, lora1, _load_tile(lora1_b + WIDTH * RANK, columns, ranks, WIDTH, RANK).T)
            if CLAMP is not None:
                x, value = _clamp(x, value, CLAMP)
            if OFFSET != 0:
                value += OFFSET
            sigmoid, _ = _sigmoid_of_cubic(x, LINEAR, CUBIC)
            y = x * sigmoid * value
        else:
            y = tl.where(x < 0, 0, x * x)
        if probs is not None:
            y *= prob
        y = y.to(outputs.dtype.element_ty)
        tl.store(outputs + rows[:, None] * WIDTH + columns[None, :], y, mask)
        if amaxes is not None:
            amax = tl.maximum(amax, tl.abs(y.to(tl.float32)))
        if lora2_a is not None:
            lora2 = _add_dot(lora2, y, _load_tile(lora2_a, ranks, columns, RANK, WIDTH).T)
    _store_amax(amaxes, amax)
    if lora2_a is not None:
        lora2_pointers = lora2s + (tl.program_id(1) * num_rows + rows[:, None]) * RANK + ranks[None, :]
        tl.store(lora2_pointers, lora2, (rows[:, None] < num_rows) & (ranks[None, :] < RANK))


@triton.jit(do_not_specialize=["num_rows"])
def _backward(
    inputs: tl.tensor, probs: tl.tensor, lora1s: tl.tensor, lora1_b: tl.tensor, lora2_a: tl.tensor, grads: tl.tensor,
    grad_lora2s: tl.tensor, grad_inputs: tl.tensor, grad_lora1s: tl.tensor, grad_probs: tl.tensor, amaxes: tl.tensor,
    num_rows: tl.tensor, RECOMPUTE: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr, RANK: tl.constexpr,
    BLOCK_RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
    LINEAR: tl.constexpr, CUBIC: tl.constexpr, CLAMP: tl.constexpr, OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    ranks = tl.arange(0, BLOCK_RANK)
    grad_lora1 = tl.zeros((ROWS, BLOCK_RANK), tl.float32)
    start = tl.program_id(1) * SPAN
    grad_prob = tl.zeros((ROWS,), tl.float32)
    amax = tl.zeros((ROWS, BLOCK), tl.float32)
    if lora1s is not None:
        lora1 = _load_tile(lora1s, rows, ranks, num_rows, RANK)
    if lora2_a is not None:
        grad_lora2 = _load_tile(grad_lora2s, rows, ranks, num_rows, RANK)
    if probs is not None:
        prob = tl.load(probs + rows, rows < num_rows, other=0).to(tl.float32)[:, None]
    for step in tl.range(0, tl.minimum(SPAN, WIDTH - start), BLOCK, num_stages=STAGES):
        columns = start + step + tl.arange(0, BLOCK)
        offsets = rows[:, None] * (WIDTH + WIDTH * GATED) + columns[None, :]
        mask = (rows[:, None] < num_rows) & (columns[None, :] < WIDTH)
        grad_pointers = grads + rows[:, None] * WIDTH + columns[None, :]
        x = tl.load(inputs + offsets, mask, other=0).to(tl.float32)
        grad = tl.load(grad_pointers, mask, other=0).to(tl.float32)
        if lora2_a is not None:
            grad = _add_dot(grad, grad_lora2, _load_tile(lora2_a, ranks, columns, RANK, WIDTH))
        if lora1s is not None:
            b_gate = _load_tile(lora1_b, columns, ranks, WIDTH, RANK)
            x = _add_dot(x, lora1, b_gate.T)
        if GATED:
            value = tl.load(inputs + offsets + WIDTH, mask, other=0).to(tl.float32)
            if lora1s is not None:
                b_value = _load_tile(lora1_b + WIDTH * RANK, columns, ranks, WIDTH, RANK)
                value = _add_dot(value, lora1, b_value.T)
            if CLAMP is not None:
                is_gate_clamped = x > CLAMP
                is_value_clamped = tl.abs(value) > CLAMP
                x, value = _clamp(x, value, CLAMP)
            if OFFSET != 0:
                value += OFFSET
            sigmoid, argument_slope = _sigmoid_of_cubic(x, LINEAR, CUBIC)
            value_slope = x * sigmoid
            y = value_slope * value
            slope = value * sigmoid * (1 + x * (1 - sigmoid) * argument_slope)
            if CLAMP is not None:
                slope = tl.where(is_gate_clamped, 0, slope)
                value_slope = tl.where(is_value_clamped, 0, value_slope)
        else:
            y = tl.where(x < 0, 0, x * x)
            slope = tl.where(x < 0, 0, 2 * x)
        if probs is not None:
            grad_prob += tl.sum(grad * y, 1)
            grad = grad * prob
            y = y * prob
        if RECOMPUTE:
            tl.store(grad_pointers, y, mask)
        grad_x = (grad * slope).to(inputs.dtype.element_ty)
        tl.store(grad_inputs + offsets, grad_x, mask)
        if amaxes is not None:
            amax = tl.maximum(amax, tl.abs(grad_x.to(tl.float32)))
        if lora1s is not None:
            grad_lora1 = _add_dot(grad_lora1, grad_x, b_gate)
        if GATED:
            grad_value = (grad * value_slope).to(inputs.dtype.element_ty)
            tl.store(grad_inputs + offsets + WIDTH, grad_value, mask)
            if amaxes is not None:
                amax = tl.maximum(amax, tl.abs(grad_value.to(tl.float32)))
            if lora1s is not None:
                grad_lora1 = _add_dot(grad_lora1, grad_value, b_value)
    _store_amax(amaxes, amax)
    partial_rows = tl.program_id(1) * num_rows + rows
    if lora1s is not None:
        lora_mask = (rows[:, None] < num_rows) & (ranks[None, :] < RANK)
        tl.store(grad_lora1s + partial_rows[:, None] * RANK + ranks[None, :], grad_lora1, lora_mask)
    if probs is not None:
        tl.store(grad_probs + partial_rows, grad_prob, rows < num_rows)
