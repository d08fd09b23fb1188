"""The tapes of one micro-batch's forward and backward pass through the decoder."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megaplug_fast.branches.base import Describe, FixedForm, LayerInputs, Trip
from megaplug_fast.graphs import upstream
from megaplug_fast.graphs.cuts import through
from megaplug_fast.graphs.eager_call import EagerCall
from megaplug_fast.graphs.experts import CapturedTrip
from megaplug_fast.graphs.mixers import CapturedMixer, Samples
from megaplug_fast.graphs.tape import Pool, Step, Tape, unowned

type Layers = Callable[[Tensor, "Recording"], Tensor]


class Recording:
    """While its first pass is captured, it is also the branches' `Runner`."""

    def __init__(self, pool: Pool, layers: Layers) -> None:
        self._pool = pool
        self._layers = layers
        self._forward_tape = Tape(pool)
        self._backward_tape = Tape(pool)
        self._is_captured = False
        self._values: dict[Hashable, Any] = {}
        """These are the results of `read`, which stay allocated for the whole pass."""
        self._samples: dict[Describe, Samples] = {}
        self._passed: Tensor | None = None
        """A tape takes its input from here, and leaves its output here."""

    def __call__(self, x: Tensor, inputs: LayerInputs, when_done: Step) -> Tensor:
        """Run the layers. `when_done` is called once their backward pass has ended."""
        self._inputs = inputs
        # The layers' parameters get their gradients even if `x` needs none.
        return _Pass.apply(x if x.requires_grad else x.detach().requires_grad_(), self, when_done)

    def read[Result](self, function: Callable[..., Result], /, *constants: Hashable) -> Result:
        key = (function, *constants)
        if key not in self._values:
            self._values[key] = self.eagerly(function, *constants)
        return self._values[key]

    def eagerly[Result](self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        return EagerCall(self._pool, lambda *given: function(self._inputs, *given)).capture(arguments)

    def mix(self, function: Callable[..., Tensor], form: FixedForm | None, /, *inputs: Tensor) -> Tensor:
        if form is None or (samples := self._load(form.describe)).description is None:
            return self.eagerly(function, *inputs)
        mixer = CapturedMixer(self._pool, samples, form.kernel, lambda *given: function(self._inputs, *given))
        return through(mixer, inputs)[0]

    def on_cpu(self, step: Step) -> None:
        self._pool.tape.run(step)

    def before_graph(self, step: Step) -> None:
        self._pool.tape.before_graph(step)

    def visit_experts(self, trip: Trip, outgoing: list[Tensor]) -> Tensor:
        (combined,) = through(CapturedTrip(self._pool, trip), outgoing)
        outgoing.clear()
        return combined

    def _load(self, describe: Describe) -> Samples:
        if describe not in self._samples:
            with self._pool.tape.cut(lambda: self._samples[describe].load(self._inputs)):
                self._samples[describe] = Samples(describe, self._inputs)
        return self._samples[describe]

    def _forward(self, x: Tensor) -> Tensor:
        self._passed = x
        if self._is_captured:
            self._forward_tape.play()
            return self._take()
        with self._forward_tape.capturing(), torch.enable_grad():
            first = self._buffer_like(x).requires_grad_()
            output = self._layers(first, self)
            self._trace = (first, get_gradient_edge(output))
            self._pass_on(output)
        return self._take()

    def _backward(self, grad: Tensor) -> Tensor:
        self._passed = grad
        if self._is_captured:
            self._backward_tape.play()
            return self._take()
        first, root = self._trace
        del self._trace
        with upstream.deferring_grad_ready(self._after_open_graph), self._backward_tape.capturing():
            torch.autograd.backward([root], [self._buffer_like(grad)])
            assert first.grad is not None
            self._pass_on(first.grad)
        self._values.clear()
        self._is_captured = True
        return self._take()

    def _after_open_graph(self, step: Step) -> None:
        if self._pool.open_tape:
            self._pool.open_tape.after_graph(step)
        else:
            step()

    def _buffer_like(self, tensor: Tensor) -> Tensor:
        buffer = tensor.new_empty(tensor.shape)
        target = unowned(buffer)
        self._pool.tape.before_graph(lambda: target.copy_(self._take().detach()))
        return buffer

    def _pass_on(self, result: Tensor) -> None:
        """The caller gets a copy, since a pipeline may still be sending it when the next pass begins."""
        source = unowned(result)
        self._pool.tape.after_graph(lambda: setattr(self, "_passed", source.clone()))

    def _take(self) -> Tensor:
        passed = self._passed
        self._passed = None
        assert passed is not None
        return passed


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, recording: Recording, when_done: Step) -> Tensor:
        ctx.recording = recording
        ctx.when_done = when_done
        return recording._forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_x = ctx.recording._backward(grad)
        ctx.when_done()
        return grad_x, None, None
