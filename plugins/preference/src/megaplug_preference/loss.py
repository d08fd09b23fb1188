"""The losses of a micro-batch's pairs. No shape depends on the data, so the host never waits for the GPU."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from megaplug_preference.settings import Dpo


def dpo_loss(settings: Dpo, batch: Mapping[str, Tensor], log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The host averages over samples, so each of a pair's two bears the pair's loss."""
    mask = batch["loss_mask"]
    per_token = torch.stack([log_probs - batch["reference_log_probs"], log_probs, mask], dim=-1)
    ratios, likelihoods, lengths = _sum_by_answer(per_token, batch["sample_ids"], mask != 0).unbind(-1)
    is_pair, lengths = lengths[:, 1] > 0, lengths.clamp(min=1)

    chosen, rejected = (settings.beta * ratios).unbind(-1)
    margins = chosen - rejected
    if settings.loss == "ipo":  # on means over tokens, as in trl
        means = ratios / lengths
        losses = (means[:, 0] - means[:, 1] - 0.5 / settings.beta).square()
    else:  # sigmoid is robust without smoothing
        smoothing = settings.label_smoothing
        losses = softplus(-margins) - margins * (smoothing / (1 - 2 * smoothing))
    if settings.sft_weight:
        losses = losses - settings.sft_weight * likelihoods[:, 0] / lengths[:, 0]

    rewards = {
        "reward_accuracy": margins > 0,
        "reward_margin": margins,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
    }
    pairs = is_pair.sum()
    return 2 * (losses * is_pair).sum(), {name: (values.detach().sum(), pairs) for name, values in rewards.items()}


def _sum_by_answer(values: Tensor, sample_ids: Tensor, supervised: Tensor) -> Tensor:
    """From [row, token, value] to [pair, side, value], with zeros after the last pair.

    Samples without supervised tokens are padding, which merged rows have between their pairs.
    """
    latest = torch.where(supervised, sample_ids, -1).flatten().cummax(0).values
    answers = (latest != pad(latest, (1, -1), value=-1)).cumsum(0).sub(1).clamp(min=0)
    # In FP64 the order of a GPU's atomic additions does not show.
    sums = values.new_zeros(len(answers) + len(answers) % 2, values.size(-1), dtype=torch.float64)
    return sums.index_add(0, answers, values.flatten(0, 1).double()).float().unflatten(0, (-1, 2))
