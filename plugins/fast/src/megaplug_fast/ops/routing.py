"""A router in one product and one pass each way, its auxiliary loss's gradient included."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.top_k import Scoring, Tallies, choose, choose_backward
from megaplug_fast.ops.gradients import already_added, widened
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.weights import Dense


class Choice(NamedTuple):
    experts: Tensor
    """[tokens, top-k]"""
    weights: Tensor
    """[tokens, top-k], differentiable."""
    counts: Tensor
    """[experts]: how many tokens go to each."""


class Balance(Protocol):
    def __call__(self, counts: Tensor, sums: Tensor) -> Callable[[], Tensor]:
        """From the tallies of `choose`, a function that gives the backward pass the gradient of `sums`."""


def route(
    x: Tensor, gating: Dense, bias: Tensor | None, scoring: Scoring, tallies: Tallies, balance: Balance | None
) -> Choice:
    return Choice(*_Route.apply(x, gating, bias, scoring, tallies, balance, *gating.trained))


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gating: Dense, bias: Tensor | None, scoring: Scoring, tallies: Tallies,
        balance: Balance | None, *trained: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        logits = torch.mm(x, gating.weight.t(), **widened(x, torch.float32))
        experts, weights, counts, *for_loss = choose(logits, bias, scoring, tallies)
        ctx.save_for_backward(x, logits, experts)
        ctx.gating, ctx.settings, ctx.pull = gating, (scoring, tallies), balance and balance(*for_loss)
        ctx.mark_non_differentiable(experts, counts)
        ctx.set_materialize_grads(False)
        return experts, weights, counts

    @staticmethod
    def backward(ctx: Any, _: None, grad: Tensor, __: None) -> tuple[Tensor | None, ...]:
        (x, logits, experts), gating, (scoring, tallies) = ctx.saved_tensors, ctx.gating, ctx.settings
        grad = choose_backward(logits, experts, scoring, tallies, grad.contiguous(), ctx.pull and ctx.pull(), x.dtype)
        gating.add_gradient(Operand(grad), Operand(x))
        return gating.multiply_back(Operand(grad), None), *[None] * 5, *map(already_added, gating.trained)
