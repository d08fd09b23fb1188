"""One part of the speed estimate, as components see it and revise it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from core_hooks.api.errors import MegaplugError


@dataclass(frozen=True)
class Work:
    """The cost of one part's forward and backward pass on one rank. Recompute and network time are added later."""

    part: str
    """A kind of layer such as "gdn", or "loss", or "optimizer", which counts per parameter instead of per token."""

    products: float
    """The GEMM FLOPs per token."""

    traffic: Mapping[str, float] = field(default_factory=dict)
    """The bytes per token that are read from or written to GPU memory, as named terms."""

    host: Mapping[str, float] = field(default_factory=dict)
    """The CPU overhead in seconds per micro-batch, as named terms."""

    learned: float = 1.0
    """The fraction of the tokens that are supervised."""

    attention_flops: float = 0.0
    """The FLOPs per token of softmax attention's forward pass. `products` leaves them out, since they run slower."""

    def without(self, *terms: str) -> Self:
        """Return a copy in which neither `traffic` nor `host` has these terms."""
        traffic = {name: size for name, size in self.traffic.items() if name not in terms}
        cpu_overhead = {name: seconds for name, seconds in self.host.items() if name not in terms}
        return replace(self, traffic=traffic, host=cpu_overhead)


def checked_work(revised: object, component: str) -> Work:
    """Return the result of a component's `work` function, or raise if it is no valid `Work`."""
    if not isinstance(revised, Work):
        raise MegaplugError(f"The `work` of {component} returned {revised!r}. It must return a Work for every part.")
    terms = [revised.products, revised.attention_flops, *revised.traffic.values(), *revised.host.values()]
    if not all(term >= 0 for term in terms):
        raise MegaplugError(f"The `work` of {component} returned {revised}. Give it no negative term.")
    return revised
