"""A projection by itself, which can add its output to the residual stream."""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast.ops.projection import Output, Projection
from megaplug_fast.ops.weights import LowRank


def linear(x: Tensor, projection: Projection, residual: Tensor | None = None, use: Output = Output.NEW) -> Tensor:
    return _Linear.apply(x, residual, projection, use, *projection.trained)


def finished(ctx: Any, output: Tensor, residual: Tensor | None, use: Output) -> Tensor:
    """Tell autograd if the output took the residual's place."""
    if output is residual and use is Output.IN_PLACE:
        ctx.mark_dirty(residual)
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, projection: Projection, use: Output, *trained: Tensor
    ) -> Tensor:
        whole, local = projection.whole_input(x, ctx.needs_input_grad[0]), projection.local_adapter()
        narrow = projection.narrow(whole := whole(), local)
        output = projection.output(whole, local and LowRank(narrow, local.up), residual, use)
        ctx.save_for_backward(narrow, *projection.kept(x, whole))
        ctx.projection, ctx.local = projection, local
        return finished(ctx, output, residual, use)

    @staticmethod
    def backward(ctx: Any, skipped: Tensor) -> tuple[Tensor | None, ...]:
        (narrow, *x), projection, local = ctx.saved_tensors, ctx.projection, ctx.local
        whole, grad = projection.input_again(*x), projection.whole_gradient(skipped)
        grad_narrow = projection.narrow_gradient(grad, local)
        grad_x = ctx.needs_input_grad[0] and projection.input_gradient(grad, local and LowRank(grad_narrow, local.down))
        projection.add_gradients(grad, whole(), narrow, grad_narrow)
        return (
            grad_x() if grad_x else None,
            skipped if ctx.needs_input_grad[1] else None,
            None,
            None,
            *projection.added(),
        )
