"""Lay tokens out by expert, and add the experts' outputs back up. The host never learns a count."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128
"""Each expert's rows are padded with zeros to a multiple of this, so that a tile of a product has one expert."""


@dataclass(frozen=True)
class Route:
    """There is room for any routing. The rows beyond the last expert's hold nothing, and never reach a token."""

    rows: Tensor
    """[tokens, top-k]: where each token goes. One past the last row means nowhere."""
    tokens: Tensor
    """[rows]: each row's token, or -1."""
    weights: Tensor
    """[rows]: the router's probabilities, differentiable."""
    bounds: Tensor
    """[experts + 1]: where each expert's rows start."""
    tile_experts: Tensor
    """[rows / TILE]: each tile's expert, or the number of experts if it has none."""

    @classmethod
    def plan(cls, probabilities: Tensor, chosen: Tensor, top_k: int) -> Self:
        """Both are the router's, [tokens, experts]."""
        (count, experts), device = chosen.shape, chosen.device
        room = (triton.cdiv(count * top_k, TILE) + experts) * TILE
        ranks = chosen.t().contiguous().cumsum(1)
        bounds = torch.nn.functional.pad(((ranks[:, -1] + (TILE - 1)) & -TILE).cumsum(0), (1, 0))
        everywhere = torch.where(chosen, ranks.t() + (bounds[:-1] - 1), room)
        rows, picked = everywhere.topk(top_k, dim=1, largest=False, sorted=False)
        rows = rows.contiguous()
        tokens = torch.full((room + 1,), -1, device=device)
        tokens.scatter_(0, rows.flatten(), torch.arange(count * top_k, device=device) // top_k)
        weights = probabilities.new_zeros(room + 1).scatter(
            0, rows.flatten(), probabilities.gather(1, picked).flatten()
        )
        tile_experts = torch.searchsorted(bounds[1:], torch.arange(0, room, TILE, device=device), right=True)
        return cls(rows, tokens[:room], weights[:room], bounds, tile_experts)


def spread(x: Tensor, route: Route) -> Tensor:
    """Copy each token to its rows."""
    return _Spread.apply(x, route.rows, route.tokens)


def collect(y: Tensor, route: Route, residual: Tensor) -> Tensor:
    """Add each token's rows to `residual`."""
    return _Collect.apply(y, residual, route.rows, route.tokens)


def _gather(source: Tensor, index: Tensor, base: Tensor | None = None) -> Tensor:
    """Row i is base[i] plus every source[index[i, j]] that exists."""
    width, count = source.size(1), len(index)
    output, block = source.new_empty(count, width), min(512, triton.next_power_of_2(width))
    sizes = {"WIDTH": width, "TERMS": index.numel() // count, "BLOCK": block, "ROWS": 2048 // block}
    grid = (triton.cdiv(count, sizes["ROWS"]), triton.cdiv(width, block))
    _sum_rows[grid](source.contiguous(), index, base, output, len(source), count, **sizes)
    return output


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _gather(x, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(grad, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, residual: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _gather(y, rows, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(grad, *ctx.saved_tensors), grad, None, None


@triton.jit
def _sum_rows(
    source: tl.tensor, index: tl.tensor, base: tl.tensor, outputs: tl.tensor, limit: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for term in tl.static_range(TERMS):
        row = tl.load(index + rows * TERMS + term, rows < count, other=-1)
        total += tl.load(source + row * WIDTH + columns, inside & (row >= 0) & (row < limit), other=0).to(tl.float32)
    if base is not None:
        total += tl.load(base + at, inside, other=0).to(tl.float32)
    tl.store(outputs + at, total, inside)
