"""From gated attention's input projection to queries and keys, normed and rotated, and values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.rotation import norm_and_rotate, norm_and_rotate_backward
from megaplug_fast.ops.gradients import SharedGradient, add_partials
from megaplug_fast.ops.norm import Norm


class Groups(NamedTuple):
    keys: int
    queries: int
    size: int

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Query, gate, key and value, each as [tokens, groups, heads, size]."""
        return projected.unflatten(1, (self.keys, -1, self.size)).split([self.queries, self.queries, 1, 1], dim=2)


def attention_inputs(
    projected: Tensor, shared: SharedGradient, norms: tuple[Norm, Norm], cos_sin: Tensor, groups: Groups
) -> tuple[Tensor, ...]:
    """`norms` are the query's and the key's. `cos_sin` has each token's cosines and sines."""
    return _Inputs.apply(projected, shared, norms, cos_sin, groups, *(norm.gain for norm in norms))


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, shared: SharedGradient, norms: tuple[Norm, Norm], cos_sin: Tensor, groups: Groups,
        *gains: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.save_for_backward(projected, cos_sin)
        ctx.norms, ctx.shared, ctx.groups = norms, shared, groups
        query, _, key, value = groups.split(projected)
        rotated = (norm_and_rotate(x, *norm, cos_sin) for x, norm in zip((query, key), norms, strict=True))
        return *rotated, value.squeeze(2).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (projected, cos_sin), gradient = ctx.saved_tensors, ctx.shared.take()
        parts, targets = ctx.groups.split(projected), ctx.groups.split(gradient)
        grad_gains = [
            add_partials(gain, norm_and_rotate_backward(x, gain, eps, shift, cos_sin, grad.contiguous(), target))
            for x, target, (gain, eps, shift), grad in zip(parts[::2], targets[::2], ctx.norms, grads[:2], strict=True)
        ]
        targets[3].copy_(grads[2].unsqueeze(2))
        return gradient, None, None, None, None, *grad_gains
