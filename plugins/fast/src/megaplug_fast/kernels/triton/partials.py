"""Finish a small weight's gradient from the partial sums of a kernel's programs, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

PROGRAMS = 528
"""For kernels that sum over all tokens: four on each multiprocessor of an H100."""


def add_up(partials: Tensor, total: Tensor) -> None:
    """`partials` is contiguous, with a row for each program."""
    width = total.numel()
    columns = 32 if width > 4096 else 8
    _add[(cdiv(width, columns),)](partials, total, len(partials), width, 4096 // columns, columns)


@triton.jit(do_not_specialize=["count"])
def _add(
    partials: tl.tensor, totals: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns[None, :] < WIDTH)
        total += tl.load(partials + rows * WIDTH + columns[None, :], inside, other=0)
    before = tl.load(totals + columns, columns < WIDTH).to(tl.float32)
    tl.store(totals + columns, before + tl.sum(total, 0), columns < WIDTH)
