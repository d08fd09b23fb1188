"""Tie the steps on a tape to autograd while the first pass is captured."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Cut(Protocol):
    """Work that cannot be captured as it is. Each method puts its steps on the open tape, and returns new tensors."""

    def capture_forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def capture_backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor | None]: ...

    @property
    def is_differentiable(self) -> Sequence[bool]:
        """This has an entry for each result of `capture_forward`."""


def through(cut: Cut, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _Through.apply(cut, *inputs)


def gradients_of(leaves: Sequence[Tensor]) -> list[Tensor]:
    return [x.grad for x in leaves if x.grad is not None]


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cut: Cut, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.cut = cut
        outputs = cut.capture_forward(inputs)
        ctx.mark_non_differentiable(*(x for x, has in zip(outputs, cut.is_differentiable, strict=True) if not has))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.cut.capture_backward(grads)
