"""Two projections around an activation: a dense MLP, a shared expert, or the routed experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.activations import ActivationFunction
from megaplug_fast.kernels.triton.activation import Activation, can_fuse_lora
from megaplug_fast.ops.linear import mark_if_in_place
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.projection import Adapter, Output, Projection
from megaplug_fast.ops.weights import LoraTerm


class FeedForward(NamedTuple):
    fc1: Projection
    fc2: Projection
    function: ActivationFunction
    fc1_bias: Tensor | None = None
    """This is [out], or [experts, out]. A caller adds the bias of fc2 to the residual."""

    def __call__(
        self, x: Tensor, probs: Tensor | None = None, residual: Tensor | None = None, use: Output = Output.NEW
    ) -> Tensor:
        """Compute residual + fc2(probs * activation(fc1(x))). `x` and `residual` are [tokens, hidden size].

        `probs` has a factor for each row of fc1's output: the router's probabilities, or the shared expert's gate.
        """
        trainable = (*self.fc1.trainable, *self.fc2.trainable)
        return _FeedForward.apply(x, probs, residual, self.fc1_bias, self, use, *trainable)

    def activation(
        self, fc1_output: Tensor, probs: Tensor | None, lora1: Tensor | None, fused: tuple[Adapter | None, ...]
    ) -> Activation:
        """Set up the activation's kernels. `lora1` is the LoRA activation of fc1.

        `fused` has an entry for fc1 and one for fc2: the adapter whose neighbouring GEMM runs in the kernels, or None.
        """
        adapter1, adapter2 = fused
        return Activation(
            fc1_output,
            self.function,
            probs,
            lora1 if adapter1 else None,
            adapter1.lora_b if adapter1 else None,
            adapter2.lora_a if adapter2 else None,
            self.fc1.weights.is_fp8 or self.fc2.weights.is_fp8,
        )


def _sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    total = partials[0] if len(partials) == 1 else partials.sum(0)
    return total.to(dtype)


class _FeedForward(torch.autograd.Function):
    """Saves fc1's output, and recomputes the activation from it in the backward pass.

    `lora1` and `lora2` are the LoRA activations of fc1 and fc2, which lie between an adapter's two matrices.
    `kept1` and `kept2` are the masks of their dropout.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, probs: Tensor | None, residual: Tensor | None, fc1_bias: Tensor | None, block: FeedForward,
        use: Output, *trainable: Tensor,
    ) -> Tensor:  # fmt: skip
        fc1, fc2, *_ = block
        training = ctx.needs_input_grad[0]
        wait_for_input = fc1.gather_input(x, training)
        adapter1 = fc1.local_adapter()
        adapter2 = fc2.local_adapter()
        adapters = (adapter1, adapter2)
        fc1_input = wait_for_input()
        # If the activation's kernels cannot take the adapters, their GEMMs run as in any other projection.
        fuses_lora = all(can_fuse_lora(len(each.lora_a), x) and not each.drops_input for each in adapters if each)

        lora1 = kept1 = term1 = None
        if adapter1:
            lora1, kept1 = fc1.lora_activation(fc1_input, adapter1)
            term1 = None if fuses_lora else LoraTerm(lora1, adapter1.lora_b)
        if fc1_bias is None:
            fc1_output = fc1.forward(fc1_input, term1)
        else:
            fc1_output = fc1.weights.forward_with_bias(fc1_input, term1, fc1_bias)

        activation = block.activation(fc1_output, probs, lora1, adapters if fuses_lora else (None, None))
        activated = lora2_partials = amax = None
        # A recomputation whose output is unread needs the activation only to make `lora2`.
        if use is not Output.UNREAD or adapter2:
            activated, lora2_partials, amax = activation.forward()
        fc2_input = Operand(activated, amax, training)

        lora2 = kept2 = term2 = None
        if adapter2:
            if lora2_partials is None:
                lora2, kept2 = fc2.lora_activation(fc2_input, adapter2)
            else:
                lora2 = _sum_partials(lora2_partials, x.dtype)
            term2 = LoraTerm(lora2, adapter2.lora_b)
        if use is Output.UNREAD:
            output = torch.empty_like(x) if residual is None else residual
        else:
            output = fc2.forward(fc2_input, term2, residual, use)

        ctx.save_for_backward(
            fc1_output, probs, lora1, lora2, kept1, kept2, *fc2_input.cached_transpose, *fc1.input_to_save(x, fc1_input)
        )
        ctx.block = block
        ctx.adapters = adapters
        ctx.fuses_lora = fuses_lora
        return mark_if_in_place(ctx, output, residual, use)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        fc1_output, probs, lora1, lora2, kept1, kept2, fc2_transposed, fc2_scale, *saved_input = ctx.saved_tensors
        fc1, fc2, *_ = ctx.block
        adapter1, adapter2 = ctx.adapters
        fuses_lora = ctx.fuses_lora
        grad = fc2.gather_grad_output(grad_output)
        wait_for_input = fc1.restore_input(*saved_input)

        grad_lora2 = term2 = None
        if adapter2:
            grad_lora2 = fc2.grad_lora_activation(grad, adapter2)
            term2 = None if fuses_lora else LoraTerm(grad_lora2, adapter2.lora_a)
        # This holds the gradient of fc2's input, until the activation's kernel recomputes that input into it.
        buffer = fc2.dgrad(grad, term2, kept2)()

        activation = ctx.block.activation(fc1_output, probs, lora1, ctx.adapters if fuses_lora else (None, None))
        recompute = bool(adapter2 or (fc2.trainable and fc2_transposed is None))
        grad_preactivation, lora1_partials, grad_probs, amax = activation.backward(
            buffer, grad_lora2 if fuses_lora else None, recompute
        )
        fc2.add_wgrads(grad, fc2.restore_input(buffer, fc2_transposed, fc2_scale)(), lora2, grad_lora2, kept2)
        # Freeing these before fc1's GEMMs allocate lowers the peak memory.
        del buffer, grad

        grad_fc1_output = Operand(grad_preactivation, amax)
        grad_lora1 = term1 = None
        if adapter1:
            if fuses_lora:
                grad_lora1 = _sum_partials(lora1_partials, fc1_output.dtype)
            else:
                grad_lora1 = fc1.grad_lora_activation(grad_fc1_output, adapter1)
            term1 = LoraTerm(grad_lora1, adapter1.lora_a)
        # The TP reduction of the input's gradient overlaps with wgrad.
        wait_for_grad_x = fc1.dgrad(grad_fc1_output, term1, kept1) if ctx.needs_input_grad[0] else None
        fc1.add_wgrads(grad_fc1_output, wait_for_input(), lora1, grad_lora1, kept1)
        grad_bias = fc1.weights.bias_gradient(grad_preactivation) if ctx.needs_input_grad[3] else None

        if probs is not None:
            grad_probs = _sum_partials(grad_probs, probs.dtype)
        grad_x = wait_for_grad_x() if wait_for_grad_x else None
        grad_residual = grad_output if ctx.needs_input_grad[2] else None
        return grad_x, grad_probs, grad_residual, grad_bias, None, None, *fc1.dummy_gradients(), *fc2.dummy_gradients()
