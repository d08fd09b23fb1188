"""Tensors of zeros with the types that the run's have, which is all that a kernel's compiler sees of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megaplug_fast.ops.norm import Norm
from megaplug_fast.ops.projection import Adapter, Projection
from megaplug_fast.ops.weights import Dense
from megaplug_fast.rows import Row

TOKENS = 64


@dataclass(frozen=True)
class Blanks:
    dtype: str
    grad_dtype: str
    trained: bool
    """Whether the model's own weights are. An adapter always is."""
    hidden: int

    def zeros(self, *shape: int, dtype: str | None = None) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype or self.dtype), device="cuda")

    def tokens(self, *shape: int, dtype: str | None = None) -> Tensor:
        return self.zeros(TOKENS, *shape, dtype=dtype).requires_grad_()

    def weight(self, *shape: int, trained: bool = False) -> Tensor:
        """With the buffer that Core's data-parallel wrapper would give it."""
        weight = self.zeros(*shape).requires_grad_(self.trained or trained)
        if weight.requires_grad:
            weight.main_grad = self.zeros(*shape, dtype=self.grad_dtype)  # type: ignore[attr-defined]
        return weight

    def norm(self, width: int) -> Norm:
        return Norm(self.weight(width), 1e-6, 0.0)

    def adapter(self, inputs: int, outputs: int, rank: int) -> Adapter | None:
        if not rank:
            return None
        return Adapter(self.weight(rank, inputs, trained=True), self.weight(outputs, rank, trained=True))

    def projection(self, inputs: int, outputs: int, rank: int = 0) -> Projection:
        return Projection(Dense(self.weight(outputs, inputs)), self.adapter(inputs, outputs, rank))

    def row(self) -> Row:
        return Row(torch.tensor([0]), TOKENS, self.zeros(0).device)


def both_ways(forward: Callable[[], Tensor]) -> None:
    """As a step runs it, and as validation does."""
    output = forward()
    output.backward(torch.zeros_like(output))
    with torch.no_grad():
        forward()
