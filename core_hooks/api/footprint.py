"""One part of the memory estimate, as components see it and revise it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class Footprint:
    """Sizes are named terms, in bytes on one rank for each of `tokens`."""

    part: str
    """A kind of layer, such as "gdn"; "loss"; or "micro_batch", which has no terms and decides `tokens`."""

    tokens: float
    """Of a micro-batch, on one context-parallel rank."""

    kept: Mapping[str, float] = field(default_factory=dict)
    """From the forward pass until the backward pass."""

    working: Mapping[str, float] = field(default_factory=dict)
    """On top of that, during the part's own backward pass."""

    recomputed: frozenset[str] = frozenset()
    """The terms of `kept` that selective recompute lets go until then."""

    def without(self, *terms: str) -> Self:
        kept, working = ({k: size for k, size in each.items() if k not in terms} for each in (self.kept, self.working))
        return replace(self, kept=kept, working=working)
