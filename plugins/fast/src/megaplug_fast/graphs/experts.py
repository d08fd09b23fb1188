"""The tokens' trip to the experts of other ranks and back. The exchanges are steps, and the experts are a graph.

That graph has room for more rows than it expects, and its kernels skip the spare ones. Only real rows are sent. If more
arrive than there is room for, this rank runs its experts eagerly for that pass, and the other ranks notice nothing.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megaplug_fast.branches.base import Trip
from megaplug_fast.graphs.tape import Pool, Tape, unowned
from megaplug_fast.speedups.cuda_graphs import EXPERT_ROOM


class CapturedTrip:
    """Its inputs are the tokens and their probabilities, and its result is the experts' output for those tokens."""

    def __init__(self, pool: Pool, trip: Trip) -> None:
        assert pool.open_tape
        self._pool = pool
        self._trip = trip
        self.is_differentiable = [torch.is_grad_enabled()]
        self._capacity = -1
        self._forward_tape = Tape(pool)
        self._backward_tape = Tape(pool)
        self._results: Sequence[Tensor] = ()
        """These are the experts' output or their inputs' gradients, until they are sent back."""

    def capture_forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tape = self._tape
        self._outgoing = [unowned(x) for x in inputs]
        with tape.cut(self._forward):
            if self._trip.skips_spare_rows:
                self._read_splits()
                self._capacity = math.ceil(EXPERT_ROOM * max(self._rows, len(inputs[0])))
                self._capture_experts(self._forward_tape, self._outgoing)
                self._fixed_outputs = [unowned(x) for x in self._results]
            else:
                self._forward()
        combined = torch.empty_like(inputs[0])
        self._send_back_into([] if self._trip.is_unread else [combined])
        return [combined]

    def capture_backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        grad = grads[0].contiguous()
        self._grads = [unowned(grad)]
        with self._tape.cut(self._backward):
            if self._trip.skips_spare_rows:
                self._capture_experts(self._backward_tape, self._grads)
                self._fixed_grads = [unowned(x) for x in self._results]
            else:
                self._backward()
        grad_inputs = [torch.empty_like(x) for x in self._outgoing]
        self._send_back_into(grad_inputs)
        return grad_inputs

    @property
    def _tape(self) -> Tape:
        assert self._pool.open_tape
        return self._pool.open_tape

    def _capture_experts(self, tape: Tape, outgoing: Sequence[Tensor]) -> None:
        with tape.capturing():
            received = [x.new_empty(self._capacity, *x.shape[1:]) for x in outgoing]
            targets = [unowned(x) for x in received]
            tape.before_graph(lambda: self._send(targets, outgoing))
            (self._compute if tape is self._forward_tape else self._differentiate)(received)

    def _forward(self) -> None:
        self._read_splits()
        if self._rows <= self._capacity:
            self._forward_tape.play()
            self._results = self._fixed_outputs
        else:
            self._compute(self._receive(self._outgoing))

    def _backward(self) -> None:
        if self._rows <= self._capacity:
            self._backward_tape.play()
            self._results = self._fixed_grads
        else:
            self._differentiate(self._receive(self._grads))

    def _compute(self, received: Sequence[Tensor]) -> None:
        (has_backward,) = self.is_differentiable
        with torch.set_grad_enabled(has_backward):
            output = self._trip.run_experts(*(x.requires_grad_(has_backward) for x in received))
            self._trace = (get_gradient_edge(output), received) if has_backward else None
        self._results = [output.detach()]

    def _differentiate(self, grads: Sequence[Tensor]) -> None:
        assert self._trace
        root, received = self._trace
        self._trace = None
        torch.autograd.backward([root], grads)
        self._results = [x.grad for x in received if x.grad is not None]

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
            for target, source in zip(targets, self._results, strict=bool(targets)):
                dist.all_to_all_single(target, source[: self._rows], self._sent, self._received, self._trip.group)
            self._results = ()

        self._tape.before_graph(send_back)
