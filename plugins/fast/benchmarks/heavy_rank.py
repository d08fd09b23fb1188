"""A plugin for speed.py: from step 3 on, the mirrored peers send this rank's experts 1.5 times the mean load.

The graphs have been captured by then, for a lighter load.
"""

from collections.abc import Iterator
from typing import Any

from core_hooks import Callback, CallbackProvider, Run, hookimpl

LOAD = 1.5


class HeavyRank(Callback):
    def on_start(self, run: Run) -> None:
        import torch

        from megaplug_fast.branches.dispatch import _Trip

        # A graph reads this each time that it is replayed.
        self._is_heavy = torch.tensor(False, device="cuda")
        begin = _Trip.__init__

        def begin_with_more(trip: Any, routing: Any, context: Any) -> None:
            begin(trip, routing, context)
            own, peers = trip._counts[0, 0], trip._counts[1:, 0]
            each = (LOAD * routing.experts.numel() - own.sum()) / peers.numel()
            peers.copy_(torch.where(self._is_heavy, each.round(), peers))

        _Trip.__init__ = begin_with_more

    def on_step(self, run: Run) -> None:
        self._is_heavy.fill_(run.step >= 2)


@hookimpl
def megaplug_callbacks() -> Iterator[CallbackProvider]:
    yield CallbackProvider(name="heavy_rank", build=HeavyRank)
