"""A dense SwiGLU MLP with its activation in the epilogues of QuACK's GEMMs. It needs TP 1, no adapter or bias."""

from typing import Any, cast

import torch
from torch import Tensor

from megaplug_fast.kernels.quack import swiglu, swiglu_fp8
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.fp8_gemms import Fp8Dense
from megaplug_fast.ops.linear import mark_if_in_place
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.projection import Output
from megaplug_fast.ops.weights import Dense


def swiglu_in_gemms(block: FeedForward, x: Tensor, residual: Tensor, use: Output) -> Tensor:
    """Compute residual + block(x), all [tokens, hidden size]. Either both projections are in FP8, or neither is."""
    return _SwigluInGemms.apply(x, residual, block, use, *block.fc1.trainable, *block.fc2.trainable)


class _SwigluInGemms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, block: FeedForward, use: Output, *trainable: Tensor) -> Tensor:
        fc1, fc2, *_ = block
        training = ctx.needs_input_grad[0]
        fc1_input = Operand(x, needs_wgrad=training)
        amax = None
        if isinstance(fc1.weights, Fp8Dense):
            gate, activated, amax = swiglu_fp8.swiglu(*fc1.weights.forward_operands(fc1_input))
        else:
            gate, activated = swiglu.swiglu(x, cast(Dense, fc1.weights).weight)
        fc2_input = Operand(activated, amax, training)
        output = fc2.forward(fc2_input, None, residual, use)
        ctx.save_for_backward(gate, activated, *fc2_input.cached_transpose, *fc1.input_to_save(x, fc1_input))
        ctx.block = block
        return mark_if_in_place(ctx, output, residual, use)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, activated, fc2_transposed, fc2_scale, *saved_input = ctx.saved_tensors
        fc1, fc2, *_ = ctx.block
        grad = fc2.gather_grad_output(grad_output)
        if fc2.weights.is_fp8:
            fp8_grad, fp8_weight = fc2.weights.dgrad_operands(grad)
            grad_fc1_output = Operand(*swiglu_fp8.swiglu_backward(fp8_grad, fp8_weight, gate, activated))
            del fp8_grad, fp8_weight
        else:
            grad_fc1_output = Operand(swiglu.swiglu_backward(grad.tensor, fc2.weights.weight, gate, activated))
        fc2.add_wgrads(grad, fc2.restore_input(activated, fc2_transposed, fc2_scale)(), None, None)
        grad_x = fc1.dgrad(grad_fc1_output, None)()
        fc1.add_wgrads(grad_fc1_output, fc1.restore_input(*saved_input)(), None, None)
        return grad_x, grad.tensor, None, None, *fc1.dummy_gradients(), *fc2.dummy_gradients()
