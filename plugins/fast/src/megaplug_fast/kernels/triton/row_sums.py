"""Gather rows and sum groups of them in FP32. MoE's permute and unpermute are both cases of this."""

import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, next_power_of_2


def sum_rows(source: Tensor, terms: int, index: Tensor | None = None, base: Tensor | None = None) -> Tensor:
    """Return a matrix whose row i is base[i] plus the sum of source[index[i * terms + j]] over j < terms.

    A missing `index` is the identity, and a missing `base` is zero.
    """
    width = source.size(1)
    num_rows = len(source if index is None else index) // terms
    output = source.new_empty(num_rows, width)
    block = min(512, next_power_of_2(width))
    sizes = {"WIDTH": width, "TERMS": terms, "BLOCK": block, "ROWS": 2048 // block}
    _sum_rows[(cdiv(num_rows, sizes["ROWS"]), cdiv(width, block))](source, index, base, output, num_rows, **sizes)
    return output


def sum_ragged_rows(source: Tensor, index: Tensor, starts: Tensor) -> Tensor:
    """Return a matrix whose row i is the sum of source[index[j]] over starts[i] <= j < starts[i + 1]."""
    width = source.size(1)
    output = source.new_empty(len(starts) - 1, width)
    block = min(2048, next_power_of_2(width))
    _sum_ragged_rows[(len(output), cdiv(width, block))](source, index, starts, output, WIDTH=width, BLOCK=block)
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _sum_rows(
    source: tl.tensor, index: tl.tensor, base: tl.tensor, outputs: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr,
    TERMS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for term in tl.static_range(TERMS):
        row = rows * TERMS + term
        if index is not None:
            row = tl.load(index + row, rows < num_rows, other=0).to(tl.int64)
        acc += tl.load(source + row * WIDTH + columns, mask, other=0).to(tl.float32)
    if base is not None:
        acc += tl.load(base + offsets, mask, other=0).to(tl.float32)
    tl.store(outputs + offsets, acc, mask)


@triton.jit
def _sum_ragged_rows(
    source: tl.tensor, index: tl.tensor, starts: tl.tensor, outputs: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for term in range(tl.load(starts + row), tl.load(starts + row + 1)):
        pointers = source + tl.load(index + term).to(tl.int64) * WIDTH + columns
        acc += tl.load(pointers, columns < WIDTH, other=0).to(tl.float32)
    tl.store(outputs + row * WIDTH + columns, acc, columns < WIDTH)
