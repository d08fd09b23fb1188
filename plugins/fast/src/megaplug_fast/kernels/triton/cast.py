"""Round matrices to FP8, each with a scale from its own largest value. The host never learns a scale.

Hopper multiplies FP8 only along the contiguous dimension, so one pass also writes the transpose. Widths divide by 16,
and a transpose is filled up with zeros to such a width.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.grouped import Table
from megaplug_fast.kernels.triton.sizes import cdiv

MULTIPLE = 16
BOTH_WAYS = {"ROWS": 128, "COLUMNS": 64, "num_warps": 4}
STRAIGHT = {"ROWS": 16, "COLUMNS": 512, "num_warps": 4}
PEAKS = {"BLOCK": 8192, "num_warps": 8}
_PROGRAMS = 512
_LARGEST = {torch.float8_e4m3fn: 2.0**8, torch.float8_e5m2: 2.0**15}
"""Each type ends at 1.75 times that."""


class Cast(NamedTuple):
    """Each has a first dimension for the matrices, where the source has several."""

    straight: Tensor | None
    turned: Tensor | None
    scales: Tensor
    """Powers of two, which the values are to be multiplied by."""


def cast(source: Table, dtype: torch.dtype, straight: bool, turned: bool, peaks: Tensor | None = None) -> Cast:
    """`peaks` spares a pass over a lone matrix: it is smaller, and has the same largest magnitude."""
    first, count = source.first, source.matrices
    scanned, multiple = (first, MULTIPLE) if peaks is None else (peaks, 1)
    programs = min(cdiv(_PROGRAMS, count), max(cdiv(scanned.numel(), PEAKS["BLOCK"]), 1))
    partials, scales = (
        first.new_empty(count, programs, dtype=torch.float32),
        first.new_empty(count, dtype=torch.float32),
    )
    _find_peaks[(programs, count)](scanned, *source[1:3], partials, scanned.numel() // multiple, multiple, **PEAKS)
    return Cast(*_write(source, dtype, straight, turned, partials, scales), scales)


def transpose(source: Table) -> Tensor:
    """Of matrices that are in FP8 already."""
    _, turned = _write(source, source.first.dtype, False, True, None, None)
    assert turned is not None
    return turned


def _write(
    source: Table, dtype: torch.dtype, straight: bool, turned: bool, partials: Tensor | None, scales: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    first, (height, width), tile = source.first, source.first.shape, BOTH_WAYS if turned else STRAIGHT
    several = () if source.offsets is None else (source.matrices,)
    outputs = (
        first.new_empty(*several, height, width, dtype=dtype) if straight else None,
        first.new_empty(*several, width, cdiv(height, MULTIPLE) * MULTIPLE, dtype=dtype) if turned else None,
    )
    grid = (cdiv(height, tile["ROWS"]) * cdiv(width, tile["COLUMNS"]), source.matrices)
    sizes = (0 if partials is None else partials.size(1), height, width, _LARGEST[dtype], _PROGRAMS)
    _cast[grid](*source[:3], *outputs, partials, scales, *sizes, **tile)
    return outputs


@triton.jit(do_not_specialize=["units"])
def _find_peaks(
    first: tl.tensor, offsets: tl.tensor, UNIT: tl.constexpr, partials: tl.tensor, units: tl.tensor,
    MULTIPLE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """It starts at the end, which the cache still holds, and so leaves the start there for the cast."""
    size, peak = units.to(tl.int64) * MULTIPLE, tl.zeros((BLOCK,), tl.float32)
    blocks = tl.cdiv(size, BLOCK).to(tl.int32)
    if offsets is not None:
        first += tl.load(offsets + tl.program_id(1)) * UNIT
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = (blocks - 1 - block).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        peak = tl.maximum(peak, tl.abs(tl.load(first + at, at < size, other=0).to(tl.float32)))
    tl.store(partials + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.max(peak))


@triton.jit
def _scale(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The least power of two that brings the peak below 1.75 * LARGEST. An infinite peak makes the product NaN."""
    bits = tl.maximum(peak, 1e-30).to(tl.int32, bitcast=True)
    return ((bits + 0x200000) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / LARGEST)


@triton.jit(do_not_specialize=["count", "height"])
def _cast(
    first: tl.tensor, offsets: tl.tensor, UNIT: tl.constexpr, straight: tl.tensor, turned: tl.tensor,
    partials: tl.tensor, scales: tl.tensor, count: tl.tensor, height: tl.tensor, width: tl.tensor,
    LARGEST: tl.constexpr, PARTIALS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    across, matrix = tl.cdiv(width, COLUMNS), tl.program_id(1).to(tl.int64)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = rows[:, None] * width + columns[None, :], (rows[:, None] < height) & (columns[None, :] < width)
    if offsets is not None:
        first += tl.load(offsets + matrix) * UNIT
    x = tl.load(first + at, inside, other=0.0)
    if partials is not None:
        some = tl.arange(0, PARTIALS)
        scale = _scale(tl.max(tl.load(partials + matrix * count + some, some < count, other=0)), LARGEST)
        if tl.program_id(0) == 0:
            tl.store(scales + matrix, scale)
        x = x.to(tl.float32) * tl.div_rn(1.0, scale)
    if straight is not None:
        tl.store(straight + matrix * height * width + at, x.to(straight.dtype.element_ty), inside)
    if turned is not None:
        length = tl.cdiv(height, 16) * 16
        place = turned + (matrix * width + columns[:, None]) * length + rows[None, :]
        tl.store(place, x.to(turned.dtype.element_ty).T, (columns[:, None] < width) & (rows[None, :] < length))
