"""Sum the partial gradients that a kernel's programs wrote for a small weight. The sum is deterministic."""

import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

REDUCTION_PROGRAMS = 528
"""The number of programs for a kernel that sums over all tokens: four on each SM of an H100."""


def add_partial_sums(partials: Tensor, main_grad: Tensor) -> None:
    """Add the sum over dimension 0 of `partials`, a contiguous [programs, *main_grad.shape], to `main_grad`."""
    width = main_grad.numel()
    columns = 32 if width > 4096 else 8
    _add_partials[(cdiv(width, columns),)](partials, main_grad, len(partials), width, 4096 // columns, columns)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["main_grad"])
def _add_partials(
    partials: tl.tensor, main_grad: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, num_rows, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        mask = (rows < num_rows) & (columns[None, :] < WIDTH)
        acc += tl.load(partials + rows * WIDTH + columns[None, :], mask, other=0)
    previous = tl.load(main_grad + columns, columns < WIDTH).to(tl.float32)
    tl.store(main_grad + columns, previous + tl.sum(acc, 0), columns < WIDTH)
