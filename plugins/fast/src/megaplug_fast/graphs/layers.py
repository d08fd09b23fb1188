"""The loop over the decoder's fused branches, with their recompute, as it is captured.

Megatron's own loop cannot be. Its checkpoints read the random state, and its modules' hooks wait for collectives.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast.graphs import upstream
from megaplug_fast.graphs.recording import Recording
from megaplug_fast.install.forward import FusedForward
from megaplug_fast.ops.projection import Output


class _Segment(NamedTuple):
    branches: Sequence[FusedForward]
    is_recomputed: bool


class FusedLayers:
    """Build it after the first pass, which shows whether each fused branch may run on this card."""

    def __init__(self, chunk: Chunk) -> None:
        self._config = chunk.config
        self._layers = [upstream.branch_forwards(chunk, layer) for layer in chunk.decoder.layers]
        self._branches = list(chain.from_iterable(self._layers))
        self.is_whole = bool(self._branches) and all(
            isinstance(each, FusedForward) and each.has_run for each in self._branches
        )
        """This is true if the decoder has layers, and every branch of them is fused."""

    def assumptions(self) -> list[Any]:
        """Return what the graphs take for granted."""
        return [(each.branch, each.parameter_state()) for each in self._branches]

    def prepare(self) -> None:
        """Call this before a capture, which must find the weights gathered and cast."""
        for branch in self._branches:
            branch.prepare()

    def __call__(self, x: Tensor, recording: Recording) -> Tensor:
        """`x` is [tokens, hidden size]."""
        # The first input is a leaf for autograd, which must not be overwritten.
        use = Output.NEW
        for branches, is_recomputed in self._segments():
            for branch in branches:
                recording.before_graph(branch.prepare)
            if is_recomputed:
                x = _Recomputed.apply(x, partial(_run_segment, branches, recording))
            else:
                x = branches[0].branch(x, recording, use)
            use = Output.IN_PLACE
        return x

    def _segments(self) -> Iterator[_Segment]:
        """A segment that is not recomputed has one branch."""
        config = self._config
        recomputed: list[Any] = []
        size = 1
        if config.recompute_granularity == "full":
            is_uniform = config.recompute_method == "uniform"
            size = (config.recompute_num_layers or 1) if is_uniform else 1
            recomputed = self._layers if is_uniform else self._layers[: config.recompute_num_layers]
        for layers in batched(recomputed, size):
            yield _Segment(list(chain.from_iterable(layers)), True)
        for branch in chain.from_iterable(self._layers[len(recomputed) :]):
            yield _Segment([branch], branch.recomputes)


def _run_segment(branches: Sequence[FusedForward], recording: Recording, x: Tensor) -> Tensor:
    """Only the recomputation has gradients enabled, and nothing reads its output."""
    for branch in branches:
        is_unread = branch is branches[-1] and torch.is_grad_enabled()
        x = branch.branch(x, recording, Output.UNREAD if is_unread else Output.NEW)
    return x


class _Recomputed(torch.autograd.Function):
    """An activation checkpoint for a function that draws no random numbers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.function(x)
        torch.autograd.backward(output, grad)
        return x.grad, None
