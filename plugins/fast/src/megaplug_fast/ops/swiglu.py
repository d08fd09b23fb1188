"""A dense SwiGLU block without adapters, on one rank, whose activation happens inside QuACK's products."""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.quack import swiglu, swiglu_fp8
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.linear import finished
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.projection import Output


def swiglu_in_products(block: FeedForward, x: Tensor, residual: Tensor, use: Output) -> Tensor:
    """Both projections are in FP8, or neither."""
    return _Block.apply(x, residual, block, use, *block.first.trained, *block.second.trained)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, block: Any, use: Output, *trained: Tensor) -> Tensor:
        (first, second, _), training = block, ctx.needs_input_grad[0]
        whole, peaks = Operand(x, lasts=training), None
        if first.weights.rounds:
            gate, rows, peaks = swiglu_fp8.swiglu(*first.weights.factors(whole))
        else:
            gate, rows = swiglu.swiglu(x, first.weights.weight)
        output = second.output(inner := Operand(rows, peaks, training), None, residual, use)
        ctx.save_for_backward(gate, rows, *inner.kept, *first.kept(x, whole))
        ctx.block = block
        return finished(ctx, output, residual, use)

    @staticmethod
    def backward(ctx: Any, skipped: Tensor) -> tuple[Tensor | None, ...]:
        (gate, inner, turned, scale, *x), (first, second, _) = ctx.saved_tensors, ctx.block
        grad = second.whole_gradient(skipped)
        if second.weights.rounds:
            rounded, weight = second.weights.factors_back(grad)
            both = Operand(*swiglu_fp8.swiglu_backward(rounded, weight, gate, inner))
            del rounded, weight
        else:
            both = Operand(swiglu.swiglu_backward(grad.rows, second.weights.weight, gate, inner))
        second.add_gradients(grad, second.input_again(inner, turned, scale)(), None, None)
        grad_x = first.input_gradient(both, None)()
        first.add_gradients(both, first.input_again(*x)(), None, None)
        return grad_x, grad.rows, None, None, *first.added(), *second.added()
