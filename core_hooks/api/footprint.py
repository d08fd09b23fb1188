"""One part of the memory estimate, as components see it and revise it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import ModelConfig

FP32 = 4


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


def checked(revised: object, component: str) -> Footprint:
    """What a component's `memory` returned."""
    if not isinstance(revised, Footprint):
        raise MegaplugError(
            f"The `memory` of {component} returned {revised!r}. It must return a Footprint for every part."
        )
    if not revised.tokens > 0 or any(not size >= 0 for size in (*revised.kept.values(), *revised.working.values())):
        raise MegaplugError(f"The `memory` of {component} returned {revised}. Give it tokens, and no negative size.")
    return revised


def recomputed_modules(model: ModelConfig) -> set[str]:
    return set(model.recompute_modules or ()) if model.recompute_granularity == "selective" else set()
