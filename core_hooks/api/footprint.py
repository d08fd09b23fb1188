"""One part of the memory estimate, as components see it and revise it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import ModelConfig

FP32 = 4
"""The size of an FP32 element, in bytes."""


@dataclass(frozen=True)
class Footprint:
    """The activation memory of one part of the model, as named terms. Each is in bytes per token on one rank."""

    part: str
    """A kind of layer such as "gdn", or "backward", or "loss", or "micro_batch". The last only sets `tokens`."""

    tokens: float
    """The number of tokens in a micro-batch on one context-parallel rank."""

    kept: Mapping[str, float] = field(default_factory=dict)
    """The activations that the forward pass saves for the backward pass."""

    working: Mapping[str, float] = field(default_factory=dict)
    """The temporary buffers that this part's backward pass needs on top of `kept`."""

    recomputed: frozenset[str] = frozenset()
    """The terms of `kept` that selective recompute frees, and computes again in the backward pass."""

    def without(self, *terms: str) -> Self:
        """Return a copy in which neither `kept` nor `working` has these terms."""
        kept = {name: size for name, size in self.kept.items() if name not in terms}
        working = {name: size for name, size in self.working.items() if name not in terms}
        return replace(self, kept=kept, working=working)


def checked_footprint(revised: object, component: str) -> Footprint:
    """Return the result of a component's `memory` function, or raise if it is no valid `Footprint`."""
    if not isinstance(revised, Footprint):
        raise MegaplugError(
            f"The `memory` of {component} returned {revised!r}. It must return a Footprint for every part."
        )
    sizes = [*revised.kept.values(), *revised.working.values()]
    is_valid = revised.tokens > 0 and all(size >= 0 for size in sizes)
    if not is_valid:
        raise MegaplugError(f"The `memory` of {component} returned {revised}. Give it tokens, and no negative size.")
    return revised


def recomputed_modules(model: ModelConfig) -> set[str]:
    return set(model.recompute_modules or ()) if model.recompute_granularity == "selective" else set()
