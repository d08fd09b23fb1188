"""A function that runs in Python in every pass, between two graphs, with a backward pass of its own."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_flatten, tree_unflatten

from megaplug_fast.graphs.cuts import through
from megaplug_fast.graphs.tape import Pool, differs, unowned


class EagerCall:
    """It reads its arguments where the graphs leave them. Its results are copied to where the next graph reads them."""

    def __init__(self, pool: Pool, function: Callable[..., Any]) -> None:
        self._pool = pool
        self._function = function
        self._described_results: Any = None
        self._roots: list[GradientEdge] = []
        self._new: Sequence[Tensor] = ()
        """These are the latest results or gradients, until they are copied."""

    def capture(self, arguments: Sequence[Any]) -> Any:
        leaves, self._structure = tree_flatten(arguments)
        self._leaves = [unowned(x) if isinstance(x, Tensor) else x for x in leaves]
        has_gradient = [isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled() for x in leaves]
        self._differentiated = list(compress(range(len(leaves)), has_gradient))
        # The function may save its arguments for some samples and not for others. So none is freed before its backward.
        self._kept = [x.detach() for x in leaves if isinstance(x, Tensor) and self._differentiated]
        outputs = iter(through(self, list(compress(leaves, has_gradient))))
        structure, described = self._described_results
        return tree_unflatten([next(outputs) if is_tensor else each for is_tensor, each in described], structure)

    def capture_forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if inputs:
            self._anchor = torch.empty(0, device=inputs[0].device, requires_grad=True)
        self._pool.tape.run(self._forward)
        self.is_differentiable = [x.requires_grad for x in self._new]
        return self._allocate()

    def capture_backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        self._grads = [unowned(grad) for grad in compress(grads, self.is_differentiable)]
        self._pool.tape.run(self._backward)
        grad_inputs = self._allocate()
        self._kept = []
        return grad_inputs

    def _allocate(self) -> list[Tensor]:
        """Return the open graph's first tensors, into which each pass copies what is new."""
        buffers = [torch.empty_like(x) for x in self._new]
        targets = [unowned(buffer) for buffer in buffers]

        def copy() -> None:
            if targets:
                torch._foreach_copy_(targets, [x.detach() for x in self._new])
            self._new = ()

        self._pool.tape.before_graph(copy)
        return buffers

    def _forward(self) -> None:
        leaves = list(self._leaves)
        with torch.set_grad_enabled(bool(self._differentiated)):
            if self._differentiated:
                for index, x in zip(self._differentiated, _Entry.apply(self, self._anchor), strict=True):
                    leaves[index] = x
            results, structure = tree_flatten(self._function(*tree_unflatten(leaves, self._structure)))
            self._new = [x for x in results if isinstance(x, Tensor)]
            self._roots = [get_gradient_edge(x) for x in self._new if x.requires_grad]
        described = [(True, (x.shape, x.dtype)) if isinstance(x, Tensor) else (False, x) for x in results]
        self._described_results = self._described_results or (structure, described)
        if described != self._described_results[1]:
            raise differs("the shapes of a micro-batch have changed")

    def _backward(self) -> None:
        roots = self._roots
        self._roots = []
        torch.autograd.backward(roots, self._grads)


class _Entry(torch.autograd.Function):
    """Makes the arguments differentiable without making them leaves.

    A leaf cannot be overwritten in place, and autograd would clone its gradient.
    """

    @staticmethod
    def forward(ctx: Any, call: EagerCall, anchor: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        return tuple(call._leaves[index].detach() for index in call._differentiated)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        ctx.call._new = grads
        return None, None
