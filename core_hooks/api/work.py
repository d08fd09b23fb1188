"""One part of the speed estimate, as components see it and revise it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from core_hooks.api.errors import MegaplugError


@dataclass(frozen=True)
class Work:
    """What a forward and a backward pass cost one rank. Recompute and communication are added later."""

    part: str
    """A kind of layer, such as "gdn"; "loss"; or "optimizer", which counts parameters in place of tokens."""

    products: float
    """Floating-point operations in matrix products, for each token."""

    traffic: Mapping[str, float] = field(default_factory=dict)
    """By name, bytes to and from the GPU's memory for each token."""

    host: Mapping[str, float] = field(default_factory=dict)
    """By name, the seconds that the host takes for each micro-batch."""

    learned: float = 1.0
    """The share of the tokens that the loss counts."""

    def without(self, *terms: str) -> Self:
        traffic, host = ({k: size for k, size in each.items() if k not in terms} for each in (self.traffic, self.host))
        return replace(self, traffic=traffic, host=host)


def checked_work(revised: object, component: str) -> Work:
    """What a component's `work` returned."""
    if not isinstance(revised, Work):
        raise MegaplugError(f"The `work` of {component} returned {revised!r}. It must return a Work for every part.")
    if any(not size >= 0 for size in (revised.products, *revised.traffic.values(), *revised.host.values())):
        raise MegaplugError(f"The `work` of {component} returned {revised}. Give it no negative term.")
    return revised
