"""Trade a context-parallel rank's tokens of all heads for all tokens of some heads, in the samples' own order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megaplug_fast.ops import collectives


class Exchange(NamedTuple):
    """With one rank, it only puts the rows of a micro-batch one after another; Core interleaves them."""

    group: ProcessGroup
    gathered: Tensor
    """For the ranks' tokens, one rank after another: each one's place in the samples' order."""
    in_order: Tensor
    """The inverse of `gathered`."""

    def to_heads(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """`x` is [tokens, width], made of parts of those widths. Each rank gets an equal cut of every part."""
        return _Exchange.apply(x, self, widths, True)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The way back, for a single part."""
        return _Exchange.apply(x, self, [x.size(1) * self.group.size()], False)


def _move(x: Tensor, exchange: Exchange, widths: Sequence[int], to_heads: bool) -> Tensor:
    ranks = exchange.group.size()
    if ranks == 1:
        return x.index_select(0, exchange.in_order if to_heads else exchange.gathered)
    if to_heads:
        cuts = torch.cat([part.unflatten(1, (ranks, -1)).transpose(0, 1) for part in x.split(widths, dim=1)], dim=2)
        received = collectives.all_to_all(cuts.flatten(0, 1), exchange.group)()
        return received.index_select(0, exchange.in_order)
    received = collectives.all_to_all(x.index_select(0, exchange.gathered), exchange.group)()
    cuts = received.unflatten(0, (ranks, -1)).transpose(0, 1).split([width // ranks for width in widths], dim=2)
    output = x.new_empty(len(x) // ranks, sum(widths))
    for part, cut in zip(output.split(widths, dim=1), cuts, strict=True):
        part.unflatten(1, (ranks, -1)).copy_(cut)
    return output


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Exchange, widths: Sequence[int], to_heads: bool) -> Tensor:
        ctx.way_back = exchange, widths, not to_heads
        return _move(x, exchange, widths, to_heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _move(grad, *ctx.way_back), None, None, None
