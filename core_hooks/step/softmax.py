"""Entropy and chosen tokens' log-probabilities from one TP rank's logits, with gradients, in two kernels.

Autograd would make several FP32 copies of the logits each way, and the head is bound by those passes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from core_hooks.api.batch import SoftmaxKernels


class SoftmaxSetting(NamedTuple):
    temperature: float
    tp_group: ProcessGroup
    kernels: SoftmaxKernels


class Softmax(NamedTuple):
    """These are FP32, and the same on every TP rank. Each has a row for each token."""

    largest_logit: Tensor
    log_normalizer: Tensor
    """This normalizes the logits once the largest is subtracted and the temperature applied."""

    entropy: Tensor
    log_probs: Tensor


@torch.no_grad()
def compute_softmax(logits: Tensor, ids: Tensor, setting: SoftmaxSetting) -> Softmax:
    """`logits` is [tokens, vocabulary / TP], and `ids` is [tokens, count]. A negative id gets zero."""
    temperature, tp_group, kernels = setting
    own_largest, normalizer, weighted_logits = kernels.softmax_sums(logits, temperature).split(1, dim=1)
    largest = own_largest.clone(memory_format=torch.contiguous_format)
    if tp_group.size() > 1:
        torch.distributed.all_reduce(largest, ReduceOp.MAX, group=tp_group)
    # An id in another rank's shard counts as zero here, so that the sum over the ranks is its logit.
    local_ids, is_local = _in_shard(ids, logits.size(1), tp_group.rank())
    chosen = torch.where(is_local, (logits.gather(1, local_ids) - largest) / temperature, 0)
    if tp_group.size() > 1:
        # Each rank's sums are relative to its own largest logit, and must be relative to that of all ranks.
        shift = (own_largest - largest) / temperature
        sums = torch.cat([normalizer, weighted_logits + shift * normalizer], 1) * shift.exp()
        sums = torch.cat([sums, chosen], 1)
        torch.distributed.all_reduce(sums, group=tp_group)
        normalizer, weighted_logits, chosen = sums[:, :1], sums[:, 1:2], sums[:, 2:]

    log_normalizer = normalizer.log()
    entropy = log_normalizer - weighted_logits / normalizer
    return Softmax(largest, log_normalizer, entropy, torch.where(ids >= 0, chosen - log_normalizer, 0))


class WithGradients(torch.autograd.Function):
    """Return the entropy and the log-probabilities of a `Softmax`, as functions of the logits that it came from."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, ids: Tensor, softmax: Softmax, setting: SoftmaxSetting
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, ids)
        ctx.softmax = softmax
        ctx.setting = setting
        return softmax.entropy.clone(), softmax.log_probs.clone()

    @staticmethod
    def backward(ctx: Any, entropy_grad: Tensor, log_probs_grad: Tensor) -> tuple[Tensor | None, ...]:
        """By the scaled logits, a log-probability has the gradient onehot - p, and the entropy -p (log p + entropy)."""
        logits, ids = ctx.saved_tensors
        softmax = ctx.softmax
        temperature, tp_group, kernels = ctx.setting
        chosen_grad = torch.where(ids >= 0, log_probs_grad, 0) / temperature
        slope = -entropy_grad / temperature
        factor = slope * (softmax.entropy - softmax.log_normalizer) - chosen_grad.sum(1, keepdim=True)
        normalizer = softmax.log_normalizer.exp()
        terms = torch.cat([softmax.largest_logit, factor / normalizer, slope / normalizer], 1)
        # The kernel adds the onehot terms in FP32, since one nearly cancels p for a token that the model is sure of.
        local_ids, is_local = _in_shard(ids, logits.size(1), tp_group.rank())
        additions = torch.where(is_local, chosen_grad, 0)
        return kernels.softmax_gradient(logits, temperature, terms, local_ids, additions), None, None, None


def _in_shard(ids: Tensor, width: int, tp_rank: int) -> tuple[Tensor, Tensor]:
    """Return each id's column in this rank's logits, and whether it really lies there."""
    local_ids = ids - width * tp_rank
    clamped = local_ids.clamp(0, width - 1)
    return clamped, clamped == local_ids
