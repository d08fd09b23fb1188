"""Cut each expert's rows into the tiles of a grouped product. The counts stay on the device."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, power_of_two

TILE = 128


class Schedule(NamedTuple):
    """Rows stay where they are, and a product visits them expert by expert. A *place* is a row's turn in that visit."""

    rows: int
    order: Tensor | None
    """[rows]: the row at each place. None if the rows are sorted by expert."""
    bounds: Tensor
    """[experts + 1]: each expert's first place."""
    tiles: Tensor
    """[tiles, 4]: each tile's expert, its first place and its expert's end. The spare tiles have no places."""

    @classmethod
    def of(cls, counts: Tensor, rows: int, order: Tensor | None = None) -> Self:
        """`counts` is [senders, experts]. Several senders' rows lie one after another, each sorted by expert."""
        senders, experts = counts.shape
        tiles = counts.new_empty(cdiv(rows, TILE) + experts, 4, dtype=torch.int32)
        bounds = tiles.new_empty(experts + 1)
        merged = tiles.new_empty(rows) if senders > 1 else None
        sizes = (counts.stride(0), senders, experts, power_of_two(experts), TILE)
        _plan[(experts + 1,)](counts, merged, bounds, tiles, len(tiles), *sizes)
        return cls(rows, order if merged is None else merged, bounds, tiles)


@triton.jit(do_not_specialize=["tile_count"], do_not_specialize_on_alignment=["counts"])
def _plan(
    counts: tl.tensor, order: tl.tensor, bounds: tl.tensor, tiles: tl.tensor, tile_count: tl.tensor,
    STRIDE: tl.constexpr, SENDERS: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each expert, and one more for the spare tiles."""
    expert, experts = tl.program_id(0), tl.arange(0, BLOCK)
    totals = tl.zeros((BLOCK,), tl.int32)
    for sender in range(SENDERS):
        totals += tl.load(counts + sender * STRIDE + experts, experts < EXPERTS, other=0).to(tl.int32)
    start, mine = tl.sum(tl.where(experts < expert, totals, 0)), tl.sum(tl.where(experts == expert, totals, 0))
    first_tile = tl.sum(tl.where(experts < expert, tl.cdiv(totals, TILE), 0))
    my_tiles = tl.where(expert < EXPERTS, tl.cdiv(mine, TILE), tile_count - first_tile)
    tl.store(bounds + expert, start)
    for done in range(0, my_tiles, 128):
        numbers = done + tl.arange(0, 128)
        entries = tiles + (first_tile + numbers) * 4
        tl.store(entries, expert, numbers < my_tiles)
        tl.store(entries + 1, start + numbers * TILE, numbers < my_tiles)
        tl.store(entries + 2, start + mine, numbers < my_tiles)
    if order is not None:
        earlier = 0
        for sender in range(SENDERS):
            sent = tl.load(counts + sender * STRIDE + experts, experts < EXPERTS, other=0).to(tl.int32)
            first = earlier + tl.sum(tl.where(experts < expert, sent, 0))
            length = tl.sum(tl.where(experts == expert, sent, 0))
            for done in range(0, length, 1024):
                steps = done + tl.arange(0, 1024)
                tl.store(order + start + steps, first + steps, steps < length)
            start, earlier = start + length, earlier + tl.sum(sent)
