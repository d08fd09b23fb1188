"""A dense SwiGLU block without adapters, on one rank, whose activation happens inside QuACK's products."""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.quack.swiglu import swiglu, swiglu_backward
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.linear import finished
from megaplug_fast.ops.projection import Output


def swiglu_in_products(block: FeedForward, x: Tensor, residual: Tensor, use: Output) -> Tensor:
    return _Block.apply(x, residual, block, use, *block.first.trained, *block.second.trained)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, block: Any, use: Output, *trained: Tensor) -> Tensor:
        gate, inner = swiglu(x, block.first.weights.weight)
        ctx.save_for_backward(x, gate, inner)
        ctx.block = block
        return finished(ctx, block.second.output(inner, None, residual, use), residual, use)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, inner), (first, second, _), grad = ctx.saved_tensors, ctx.block, grad.contiguous()
        both = swiglu_backward(grad, second.weights.weight, gate, inner)
        second.add_gradients(grad, inner, None, None)
        grad_x = first.input_gradient(both, None)()
        first.add_gradients(both, x, None, None)
        return grad_x, grad, None, None, *first.added(), *second.added()
