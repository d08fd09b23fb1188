"""Divide each expert's rows into the tiles of a grouped GEMM. The token counts never leave the GPU."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, next_power_of_2

TILE_ROWS = 128


class Schedule(NamedTuple):
    """The order in which a grouped GEMM visits its rows, expert by expert. The rows themselves are not moved.

    A row's *sorted index* is its position in that order.
    """

    num_rows: int
    order: Tensor | None
    """The row at each sorted index, [rows]. It is None if the rows are already sorted by expert."""
    bounds: Tensor
    """Each expert's first sorted index, [experts + 1]."""
    tiles: Tensor
    """This is [tiles, 4]: each tile's expert, its first sorted index, its expert's end, and an unused column.

    The number of tiles is an upper bound, and the spare ones are empty.
    """

    @classmethod
    def build(cls, counts: Tensor, num_rows: int, order: Tensor | None = None, first_row: int = 0) -> Self:
        """`counts` is [senders, experts], and `order` is needed only for one sender whose rows are not sorted.

        The rows of several senders lie as an all-to-all leaves them: one sender after another, each sorted by expert.
        The schedule is for a tensor with `num_rows` of them, from `first_row` on. That may reach beyond the last.
        """
        senders, experts = counts.shape
        tiles = counts.new_empty(cdiv(num_rows, TILE_ROWS) + experts, 4, dtype=torch.int32)
        bounds = tiles.new_empty(experts + 1)
        merged_order = tiles.new_empty(num_rows) if senders > 1 else None
        sizes = (counts.stride(0), senders, experts, next_power_of_2(experts), TILE_ROWS)
        _build_schedule[(experts + 1,)](counts, merged_order, bounds, tiles, len(tiles), first_row, num_rows, *sizes)
        return cls(num_rows, order if merged_order is None else merged_order, bounds, tiles)

    def one_hot(self, dtype: torch.dtype) -> Tensor:
        """Return [rows, experts], with a 1 at each row's expert."""
        sorted_indices = torch.arange(self.num_rows, device=self.bounds.device)
        if self.order is not None:
            sorted_indices = torch.empty_like(sorted_indices).scatter_(0, self.order.long(), sorted_indices)
        indices = sorted_indices[:, None]
        return ((self.bounds[:-1] <= indices) & (indices < self.bounds[1:])).to(dtype)


@triton.jit
def _sent_rows(
    counts: tl.tensor, start: tl.tensor, max_rows: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A sender's rows begin at `start`. Count each expert's from row 0 to `max_rows`, and return where they all end."""
    experts = tl.arange(0, BLOCK)
    sent = tl.load(counts + experts, experts < EXPERTS, other=0).to(tl.int32)
    ends = start + tl.cumsum(sent, 0)
    return tl.maximum(tl.minimum(ends, max_rows) - tl.maximum(ends - sent, 0), 0), start + tl.sum(sent)


@triton.jit(do_not_specialize=["max_tiles", "first_row", "max_rows"], do_not_specialize_on_alignment=["counts"])
def _build_schedule(
    counts: tl.tensor, order: tl.tensor, bounds: tl.tensor, tiles: tl.tensor, max_tiles: tl.tensor,
    first_row: tl.tensor, max_rows: tl.tensor, STRIDE: tl.constexpr, SENDERS: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """There is a program for each expert, and one more that marks the spare tiles as empty."""
    expert = tl.program_id(0)
    experts = tl.arange(0, BLOCK)
    totals = tl.zeros((BLOCK,), tl.int32)
    sender_start = -first_row
    for sender in range(SENDERS):
        sent, sender_start = _sent_rows(counts + sender * STRIDE, sender_start, max_rows, EXPERTS, BLOCK)
        totals += sent
    start = tl.sum(tl.where(experts < expert, totals, 0))
    num_rows = tl.sum(tl.where(experts == expert, totals, 0))
    first_tile = tl.sum(tl.where(experts < expert, tl.cdiv(totals, TILE_ROWS), 0))
    num_tiles = tl.where(expert < EXPERTS, tl.cdiv(num_rows, TILE_ROWS), max_tiles - first_tile)
    tl.store(bounds + expert, start)
    for block_start in range(0, num_tiles, 128):
        tile_ids = block_start + tl.arange(0, 128)
        entries = tiles + (first_tile + tile_ids) * 4
        tl.store(entries, expert, tile_ids < num_tiles)
        tl.store(entries + 1, start + tile_ids * TILE_ROWS, tile_ids < num_tiles)
        tl.store(entries + 2, start + num_rows, tile_ids < num_tiles)
    if order is not None:
        sender_start = -first_row
        for sender in range(SENDERS):
            sent, sender_end = _sent_rows(counts + sender * STRIDE, sender_start, max_rows, EXPERTS, BLOCK)
            first = tl.maximum(sender_start, 0) + tl.sum(tl.where(experts < expert, sent, 0))
            length = tl.sum(tl.where(experts == expert, sent, 0))
            for block_start in range(0, length, 1024):
                offsets = block_start + tl.arange(0, 1024)
                tl.store(order + start + offsets, first + offsets, offsets < length)
            start = start + length
            sender_start = sender_end
