"""CUDA graphs with steps in Python between them, which are recorded while they first run."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from core_hooks import MegaplugError

type Step = Callable[[], object]


class Pool:
    """The memory of graphs that are always replayed in the order of their capture."""

    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.open_tape: Tape | None = None
        """The stream is being captured for this tape."""

    @cached_property
    def handle(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @property
    def tape(self) -> "Tape":
        assert self.open_tape, "This needs a capture to be under way."
        return self.open_tape


class Tape:
    """A graph runs as soon as it is complete, so that the next step finds real values."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._steps: list[Step] = []
        self._capture = contextlib.ExitStack()
        self._before_replay: list[Step] = []
        self._from_replay_on: list[Step] = []
        """The first is the open graph's replay."""

    def play(self) -> None:
        for step in self._steps:
            step()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with self._capture:
            self._open()
            yield
            self._close()

    @contextlib.contextmanager
    def cut(self, step: Step) -> Iterator[None]:
        """Put `step` between two graphs. This time, the block runs in its place."""
        self._close()
        self._steps.append(step)
        yield
        self._open()

    def run(self, step: Step) -> None:
        with self.cut(step):
            step()

    def before_graph(self, step: Step) -> None:
        """Run `step` ahead of the open graph. It may fill the tensors that this graph has allocated first."""
        self._before_replay.append(step)

    def after_graph(self, step: Step) -> None:
        self._from_replay_on.append(step)

    def _open(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._pool.graphs.append(graph)
        self._before_replay = []
        self._from_replay_on = [graph.replay]
        self._capture.enter_context(_captured_into(graph, self._pool))
        self._capture.callback(setattr, self._pool, "open_tape", None)
        self._pool.open_tape = self

    def _close(self) -> None:
        self._capture.close()
        steps = self._before_replay + self._from_replay_on
        self._steps += steps
        for step in steps:
            step()


@contextlib.contextmanager
def _captured_into(graph: torch.cuda.CUDAGraph, pool: Pool) -> Iterator[None]:
    # Freeing an old batch's pinned memory records an event on this stream, which must not land in a graph.
    collects_garbage = gc.isenabled()
    gc.disable()
    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
    try:
        # The data loader's thread may pin memory meanwhile, which the default mode would forbid.
        with torch.cuda.graph(graph, pool.handle, torch.cuda.current_stream(), "thread_local"):
            yield
    finally:
        if collects_garbage:
            gc.enable()


def unowned(tensor: Tensor) -> Tensor:
    """Return a tensor with the same address and layout, which does not keep the memory allocated.

    Steps hold the graphs' tensors in this way, so that later graphs can reuse what the first pass has freed.
    """
    storage = tensor.untyped_storage()
    with torch.utils._python_dispatch._disable_current_modes():
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(alias, tensor.storage_offset(), tensor.size(), tensor.stride())


def differs(how: str) -> MegaplugError:
    return MegaplugError(f"Since the CUDA graphs were captured, {how}. Give speedups=-cuda_graphs.")
