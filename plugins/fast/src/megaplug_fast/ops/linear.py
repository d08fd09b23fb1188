"""A single projection, which can add its output to the residual."""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast.ops.projection import Output, Projection
from megaplug_fast.ops.weights import LoraTerm


def linear(x: Tensor, projection: Projection, residual: Tensor | None = None, use: Output = Output.NEW) -> Tensor:
    """Compute residual + projection(x). `x` is [tokens, in], and `residual` is [tokens, out]."""
    return _Linear.apply(x, residual, projection, use, *projection.trainable)


def mark_if_in_place(ctx: Any, output: Tensor, residual: Tensor | None, use: Output) -> Tensor:
    """Return `output`, and tell autograd if it has overwritten the residual."""
    if output is residual and use is Output.IN_PLACE:
        ctx.mark_dirty(residual)
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, projection: Projection, use: Output, *trainable: Tensor
    ) -> Tensor:
        wait_for_input = projection.gather_input(x, ctx.needs_input_grad[0])
        adapter = projection.local_adapter()
        gathered = wait_for_input()
        lora_activation = kept = lora_term = None
        if adapter:
            lora_activation, kept = projection.lora_activation(gathered, adapter)
            lora_term = LoraTerm(lora_activation, adapter.lora_b)
        output = projection.forward(gathered, lora_term, residual, use)
        ctx.save_for_backward(lora_activation, kept, *projection.input_to_save(x, gathered))
        ctx.projection = projection
        ctx.adapter = adapter
        return mark_if_in_place(ctx, output, residual, use)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        lora_activation, kept, *saved_input = ctx.saved_tensors
        projection = ctx.projection
        adapter = ctx.adapter
        wait_for_input = projection.restore_input(*saved_input)
        grad = projection.gather_grad_output(grad_output)
        grad_lora = lora_term = None
        if adapter:
            grad_lora = projection.grad_lora_activation(grad, adapter)
            lora_term = LoraTerm(grad_lora, adapter.lora_a)
        # The TP reduction of the input's gradient overlaps with wgrad.
        wait_for_grad_x = projection.dgrad(grad, lora_term, kept) if ctx.needs_input_grad[0] else None
        projection.add_wgrads(grad, wait_for_input(), lora_activation, grad_lora, kept)
        grad_x = wait_for_grad_x() if wait_for_grad_x else None
        grad_residual = grad_output if ctx.needs_input_grad[1] else None
        return grad_x, grad_residual, None, None, *projection.dummy_gradients()
