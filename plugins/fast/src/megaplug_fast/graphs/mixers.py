"""A mixer's kernel in graphs of its own, which a pass skips if its samples do not fit them.

Such a pass runs the mixer in Python, and runs it again for the backward pass. So it keeps nothing beside the pool.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from megaplug_fast.branches.base import Describe, LayerInputs
from megaplug_fast.graphs.cuts import gradients_of
from megaplug_fast.graphs.tape import Pool, Step, Tape, unowned


class Samples:
    """A description of the current micro-batch's samples, at the addresses where the graphs read it."""

    def __init__(self, describe: Describe, captured: LayerInputs) -> None:
        self._describe = describe
        self.description: Any = tree_map_only(Tensor, Tensor.clone, describe(captured, None))
        """This is None if the captured micro-batch cannot be described."""
        self.fit = self.description is not None
        """This is true if the graphs can take the current micro-batch."""

    def load(self, inputs: LayerInputs) -> None:
        if self.description is None:
            return
        found = self._describe(inputs, self.description)
        self.fit = found is not None
        if self.fit:
            torch._foreach_copy_(_tensors(self.description), _tensors(found))


def _tensors(description: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(description) if isinstance(leaf, Tensor)]


class CapturedMixer:
    """`kernel` takes the description and the inputs. `for_any_samples` takes only the inputs."""

    def __init__(
        self, pool: Pool, samples: Samples, kernel: Callable[..., Tensor], for_any_samples: Callable[..., Tensor]
    ) -> None:
        self._pool = pool
        self._samples = samples
        self._kernel = kernel
        self._for_any_samples = for_any_samples
        self.is_differentiable = [torch.is_grad_enabled()]

    def capture_forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        (has_backward,) = self.is_differentiable
        self._inputs = [unowned(x) for x in inputs]
        with self._capturing_or_else(self._forward), torch.set_grad_enabled(has_backward):
            leaves = [x.detach().requires_grad_(has_backward) for x in inputs]
            output = self._kernel(self._samples.description, *leaves)
            if has_backward:
                # The leaves also keep the inputs allocated, for a pass that recomputes the mixer from them.
                self._trace = (get_gradient_edge(output), leaves)
        self._output = unowned(output)
        return [output.detach()]

    def capture_backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        root, leaves = self._trace
        del self._trace
        self._grad = unowned(grads[0])
        with self._capturing_or_else(self._backward):
            torch.autograd.backward([root], grads)
        grad_inputs = gradients_of(leaves)
        self._grad_inputs = [unowned(x) for x in grad_inputs]
        return grad_inputs

    @contextlib.contextmanager
    def _capturing_or_else(self, otherwise: Step) -> Iterator[None]:
        tape = Tape(self._pool)
        with self._pool.tape.cut(lambda: tape.play() if self._samples.fit else otherwise()), tape.capturing():
            yield

    @torch.no_grad()
    def _forward(self) -> None:
        self._output.copy_(self._for_any_samples(*self._inputs))

    def _backward(self) -> None:
        leaves = [x.detach().requires_grad_() for x in self._inputs]
        with torch.enable_grad():
            torch.autograd.backward(self._for_any_samples(*leaves), self._grad)
        torch._foreach_copy_(self._grad_inputs, gradients_of(leaves))
