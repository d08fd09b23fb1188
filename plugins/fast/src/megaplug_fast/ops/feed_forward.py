"""Two projections around an activation: a dense MLP, a shared expert, or the routed experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.activation import Activation
from megaplug_fast.ops.linear import finished
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.projection import Adapter, Output, Projection
from megaplug_fast.ops.weights import LowRank


class FeedForward(NamedTuple):
    first: Projection
    second: Projection
    gated: bool
    """SwiGLU; otherwise squared ReLU."""

    def __call__(
        self, x: Tensor, row_weights: Tensor | None = None, residual: Tensor | None = None, use: Output = Output.NEW
    ) -> Tensor:
        """`row_weights` scale the activation's result, a number for each row that is multiplied."""
        return _FeedForward.apply(x, row_weights, residual, self, use, *self.first.trained, *self.second.trained)

    def activation(
        self, projected: Tensor, row_weights: Tensor | None, narrow: Tensor | None, adapters: list[Adapter | None]
    ) -> Activation:
        (before, after), peaks = adapters, self.first.weights.rounds or self.second.weights.rounds
        return Activation(projected, self.gated, row_weights, narrow, before and before.up, after and after.down, peaks)


def _total(pieces: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if pieces is None else (pieces[0] if len(pieces) == 1 else pieces.sum(0)).to(dtype)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, row_weights: Tensor | None, residual: Tensor | None, block: FeedForward, use: Output,
        *trained: Tensor,
    ) -> Tensor:  # fmt: skip
        (first, second, _), training = block, ctx.needs_input_grad[0]
        whole = first.whole_input(x, training)
        before, after = ctx.adapters = [first.local_adapter(), second.local_adapter()]
        narrow = first.narrow(whole := whole(), before)
        projected = first.output(whole, None)
        activation = block.activation(projected, row_weights, narrow, ctx.adapters)
        rows, pieces, peaks = (None, None, None) if use is Output.UNREAD and not after else activation.forward()
        inner, next_narrow = Operand(rows, peaks, training), _total(pieces, x.dtype)
        if use is Output.UNREAD:
            output = torch.empty_like(x) if residual is None else residual
        else:
            output = second.output(inner, after and LowRank(next_narrow, after.up), residual, use)
        ctx.save_for_backward(projected, row_weights, narrow, next_narrow, *inner.kept, *first.kept(x, whole))
        ctx.block = block
        return finished(ctx, output, residual, use)

    @staticmethod
    def backward(ctx: Any, skipped: Tensor) -> tuple[Tensor | None, ...]:
        projected, row_weights, narrow, next_narrow, turned, scale, *x = ctx.saved_tensors
        (first, second, _), (before, after) = ctx.block, ctx.adapters
        grad, whole = second.whole_gradient(skipped), first.input_again(*x)
        grad_next = second.narrow_gradient(grad, after)
        inner = second.input_gradient(grad, None)()  # its gradient, until the activation has been redone into it
        activation = ctx.block.activation(projected, row_weights, narrow, ctx.adapters)
        redo = bool(after or (second.trained and turned is None))
        rows, pieces, grad_weights, peaks = activation.backward(inner, grad_next, redo)
        second.add_gradients(grad, second.input_again(inner, turned, scale)(), next_narrow, grad_next)
        del inner, grad
        grad_projected, grad_narrow = Operand(rows, peaks), _total(pieces, projected.dtype)
        term = before and LowRank(grad_narrow, before.down)
        grad_x = ctx.needs_input_grad[0] and first.input_gradient(grad_projected, term)
        first.add_gradients(grad_projected, whole(), narrow, grad_narrow)
        grad_weights = None if row_weights is None else _total(grad_weights, row_weights.dtype)
        grads = (grad_x() if grad_x else None, grad_weights, skipped if ctx.needs_input_grad[2] else None)
        return *grads, None, None, *first.added(), *second.added()
