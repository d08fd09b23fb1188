"""Gather rows, and add up groups of them, in FP32."""

import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, power_of_two


def sum_rows(source: Tensor, terms: int, index: Tensor | None = None, base: Tensor | None = None) -> Tensor:
    """Row i is base[i] plus source[index[i * terms + j]] for every j. Without an index, the rows are neighbours."""
    width, count = source.size(1), len(source if index is None else index) // terms
    output, block = source.new_empty(count, width), min(512, power_of_two(width))
    sizes = {"WIDTH": width, "TERMS": terms, "BLOCK": block, "ROWS": 2048 // block}
    _sum_rows[(cdiv(count, sizes["ROWS"]), cdiv(width, block))](source, index, base, output, count, **sizes)
    return output


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    source: tl.tensor, index: tl.tensor, base: tl.tensor, outputs: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for term in tl.static_range(TERMS):
        row = rows * TERMS + term
        if index is not None:
            row = tl.load(index + row, rows < count, other=0).to(tl.int64)
        total += tl.load(source + row * WIDTH + columns, inside, other=0).to(tl.float32)
    if base is not None:
        total += tl.load(base + at, inside, other=0).to(tl.float32)
    tl.store(outputs + at, total, inside)
