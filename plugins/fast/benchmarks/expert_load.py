"""A plugin for speed.py, whose callbacks set how many tokens the mirrored peers send to this rank's experts.

Left alone, the peers send what this rank routes to its own experts, and random routers spread that unevenly.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from core_hooks import Callback, CallbackProvider, Run, hookimpl


class ExpertLoad(Callback):
    """After `steps` steps, the rank gets `load` times the mean load, and the peers spread theirs evenly."""

    def __init__(self, load: float, steps: int) -> None:
        self._load = load
        self._steps = steps

    def on_start(self, run: Run) -> None:
        import torch

        from megaplug_fast.branches.dispatch import _Trip

        # A graph reads this each time that it is replayed.
        self._is_set = torch.tensor(not self._steps, device="cuda")
        begin = _Trip.__init__

        def begin_with_load(trip: Any, routing: Any, context: Any) -> None:
            begin(trip, routing, context)
            own, peers = trip._counts[0, 0], trip._counts[1:, 0]
            each = (self._load * routing.experts.numel() - own.sum()) / peers.numel()
            peers.copy_(torch.where(self._is_set, each.round(), peers))

        _Trip.__init__ = begin_with_load

    def on_step(self, run: Run) -> None:
        self._is_set.fill_(run.step >= self._steps)


@hookimpl
def megaplug_callbacks() -> Iterator[CallbackProvider]:
    yield CallbackProvider(name="even_rank", build=partial(ExpertLoad, 1.0, 0))
    # After two steps the graphs have been captured, for a lighter load.
    yield CallbackProvider(name="heavy_rank", build=partial(ExpertLoad, 1.5, 2))
