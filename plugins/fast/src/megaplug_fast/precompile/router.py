"""Compile the router's kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megaplug_fast.kernels.triton.aux_loss import AuxLossConfig, aux_loss_and_gradient
from megaplug_fast.kernels.triton.top_k import LoadTracking, Scoring
from megaplug_fast.ops.routing import route
from megaplug_fast.ops.weights import Dense
from megaplug_fast.precompile.dummies import TOKENS, Dummies, run_train_and_eval


def fused_router(
    setting: dict[str, Any], experts: int, top_k: int, sigmoid: bool, normalized: bool, expert_bias: bool,
    aux_loss_type: str | None, per_token_loss: bool, groups: int, top_groups: int,
) -> None:  # fmt: skip
    dummies = Dummies(**setting)
    scoring = Scoring(top_k, sigmoid, normalized, 1.0, groups, top_groups)
    bias = dummies.zeros(experts, dtype="float32") if expert_bias else None

    def aux_loss(counts: Tensor, score_sums: Tensor) -> Callable[[], Tensor]:
        running_counts = None
        if aux_loss_type == "global_aux_loss":
            running_counts = (dummies.zeros(experts, dtype="float32"), dummies.zeros(dtype="float32"))
        config = AuxLossConfig(top_k, 1.0, aux_loss_type == "seq_aux_loss", per_token_loss)
        _, grad = aux_loss_and_gradient(counts, score_sums, counts, 1, running_counts, config)
        return lambda: grad

    def forward(padding: Tensor | None) -> Tensor:
        is_counted = torch.is_grad_enabled()
        has_aux_loss = aux_loss_type is not None and is_counted
        expert_loads = dummies.zeros(experts, dtype="int64") if expert_bias and is_counted else None
        tracking = LoadTracking(padding, expert_loads)
        if has_aux_loss:
            tracking = tracking._replace(sequence_ids=dummies.zeros(TOKENS, dtype="int32"), num_sequences=1)
        x = dummies.hidden_states()
        gating = Dense(dummies.weight(experts, dummies.hidden_size))
        return route(x, gating, bias, scoring, tracking, aux_loss if has_aux_loss else None).probs

    # Only the loader's batches show whether there is a padding mask, so both variants are compiled.
    for padding in (dummies.zeros(TOKENS, dtype="bool"), None):
        run_train_and_eval(partial(forward, padding))
