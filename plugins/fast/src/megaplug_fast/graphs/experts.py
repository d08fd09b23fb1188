"""The tokens' trip to the experts of other ranks and back. The exchanges are steps, and the experts are a graph.

That graph has room for more rows than it expects, and its kernels skip the spare ones. Only real rows are sent. If more
arrive than there is room for, this rank computes the excess eagerly, and the other ranks notice nothing.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megaplug_fast.branches.base import Trip
from megaplug_fast.graphs import upstream
from megaplug_fast.graphs.cuts import gradients_of
from megaplug_fast.graphs.tape import Pool, Tape, unowned
from megaplug_fast.speedups.cuda_graphs import EXPERT_ROOM

type _RunRows = Callable[[Sequence[Tensor], int], list[Tensor]]
"""The experts' forward or backward pass over some of the rows that have arrived. It also gets the first one's index."""


class CapturedTrip:
    """Its inputs are the tokens and their probabilities, and its result is the experts' output for those tokens."""

    def __init__(self, pool: Pool, trip: Trip) -> None:
        self._pool = pool
        self._trip = trip
        self.is_differentiable = [torch.is_grad_enabled()]
        self._capacity = 0
        self._traces: dict[int, tuple[GradientEdge, Sequence[Tensor]]] = {}
        """Each part of the rows has its output and inputs here until its backward pass, under its first row."""
        self._results: list[Tensor] = []
        """These are the experts' output or their inputs' gradients, until they are sent back."""
        self._excess_results: list[Tensor] = []

    def capture_forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._inputs = [unowned(x) for x in inputs]
        self._pool.tape.after_graph(self._read_splits)
        self._visit(self._inputs, self._compute)
        combined = torch.empty_like(inputs[0])
        self._send_back_into([] if self._trip.is_unread else [combined])
        return [combined]

    def capture_backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        grad = grads[0].contiguous()
        self._visit([unowned(grad)], self._differentiate)
        grad_inputs = [torch.empty_like(x) for x in self._inputs]
        self._send_back_into(grad_inputs)
        return grad_inputs

    def _visit(self, outgoing: Sequence[Tensor], run_rows: _RunRows) -> None:
        """Put a step on the tape that sends `outgoing`, and runs the experts on what arrives."""
        if not self._trip.skips_spare_rows:
            self._pool.tape.run(lambda: self._set_results(run_rows(self._receive(outgoing), 0)))
            return
        experts = Tape(self._pool)
        with self._pool.tape.cut(experts.play):
            self._capacity = self._capacity or math.ceil(EXPERT_ROOM * max(self._rows, len(outgoing[0])))
            with experts.capturing():
                buffers = [x.new_empty(self._capacity, *x.shape[1:]) for x in outgoing]
                experts.before_graph(partial(self._fill, [unowned(x) for x in buffers], outgoing, run_rows))
                results = run_rows(buffers, 0)
                experts.after_graph(partial(self._set_results, [unowned(x) for x in results]))
            # They stay allocated until they are sent back, so that the next graph puts nothing in their place.
            self._results = results

    def _fill(self, buffers: Sequence[Tensor], outgoing: Sequence[Tensor], run_rows: _RunRows) -> None:
        """Receive the graph's rows, and compute any for which it has no room."""
        if self._rows <= self._capacity:
            self._send(buffers, outgoing)
            return
        received = self._receive(outgoing)
        for buffer, x in zip(buffers, received, strict=True):
            buffer.copy_(x[: self._capacity])
        received = [x[self._capacity :].clone() for x in received]
        # The gradients of the weights are complete only once the graph has added its share.
        with upstream.deferring_grad_ready(lambda step: None):
            self._excess_results = run_rows(received, self._capacity)

    def _set_results(self, results: list[Tensor]) -> None:
        self._results = results

    def _compute(self, received: Sequence[Tensor], first_row: int) -> list[Tensor]:
        (has_backward,) = self.is_differentiable
        tokens, probs = (x.requires_grad_(has_backward) for x in received)
        with torch.set_grad_enabled(has_backward):
            output = self._trip.run_experts(tokens, probs, first_row)
            if has_backward:
                self._traces[first_row] = (get_gradient_edge(output), received)
        return [output.detach()]

    def _differentiate(self, grads: Sequence[Tensor], first_row: int) -> list[Tensor]:
        root, received = self._traces.pop(first_row)
        torch.autograd.backward([root], grads)
        return gradients_of(received)

    def _read_splits(self) -> None:
        self._sent, self._received = self._trip.splits()
        self._rows = sum(self._received)

    def _receive(self, outgoing: Sequence[Tensor]) -> list[Tensor]:
        received = [x.new_empty(self._rows, *x.shape[1:]) for x in outgoing]
        self._send(received, outgoing)
        return received

    def _send(self, targets: Sequence[Tensor], outgoing: Sequence[Tensor]) -> None:
        for target, source in zip(targets, outgoing, strict=True):
            dist.all_to_all_single(target[: self._rows], source, self._received, self._sent, self._trip.group)

    def _send_back_into(self, buffers: Sequence[Tensor]) -> None:
        """The buffers are the open graph's first tensors. Without any, the results are dropped."""
        targets = [unowned(buffer) for buffer in buffers]

        def send_back() -> None:
            for index, target in enumerate(targets):
                source = self._results[index][: self._rows]
                if self._excess_results:
                    source = torch.cat([source, self._excess_results[index]])
                dist.all_to_all_single(target, source, self._sent, self._received, self._trip.group)
            self._results = []
            self._excess_results = []

        self._pool.tape.before_graph(send_back)
