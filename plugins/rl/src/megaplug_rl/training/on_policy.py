"""What the objectives that train on the model's own answers share.

A step trains on its answers once, with the weights that generated them. So the policy ratio of PPO is always 1, and
nothing needs clipping. The engine's numerics differ from the trainer's, which importance sampling corrects.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core_hooks import Config, Engine, HeadOptions, MegaplugError, Run
from megaplug_rl.rollouts import Group
from megaplug_rl.training.settings import settings_of

type TokenColumns = dict[str, np.ndarray]

_MAX_GAP_IN_FP32 = 0.02
_MAX_GAP_IN_LOWER_PRECISION = 0.3


@dataclass
class OnPolicyObjective:
    temperature: float = 1.0
    """The engine samples at this temperature, and the trainer computes its log-probabilities at it."""

    importance_cap: float = 3.0
    """A token's importance weight, the trainer's probability over the engine's, is truncated at this."""

    max_gap: float | None = None
    """The run stops if the two log-probabilities differ by more than this on average. It defaults by precision."""

    def check(self, config: Config) -> None:
        if not self.importance_cap >= 1:
            raise MegaplugError(f"objective.importance_cap must be 1 or more, not {self.importance_cap}.")
        if self.max_gap is not None and not self.max_gap > 0:
            raise MegaplugError(f"objective.max_gap must be positive, not {self.max_gap}.")

    def head_options(self) -> HeadOptions:
        return HeadOptions(temperature=self.temperature, entropy=True)

    def metric_names(self) -> list[str]:
        return ["entropy", "sampler_gap", "importance_capped"]

    def gap_limit(self, config: Config) -> float:
        is_fp32 = config.model.params_dtype == torch.float32
        return self.max_gap or (_MAX_GAP_IN_FP32 if is_fp32 else _MAX_GAP_IN_LOWER_PRECISION)

    def second_model(self, config: Config) -> str | None:
        """Return the folder of a frozen model that scores each answer, if the objective has one."""
        return None

    @property
    def has_reference(self) -> bool:
        """Whether that second model stands for the weights that the run began with."""
        return False

    def token_columns(
        self, engine: Engine, config: Config, prompts: list[Any], answers: list[Any]
    ) -> list[TokenColumns]:
        """Return each answer's columns from the engine of `second_model`."""
        raise NotImplementedError

    def sample_columns(
        self, groups: Sequence[Group], config: Config, *, is_validation: bool
    ) -> Mapping[str, np.ndarray]:
        """Return the columns that have one value for each answer, in the order of `groups`."""
        return {}

    def has_signal(self, groups: Sequence[Group], run: Run) -> bool:
        """Say whether a step's answers teach anything. It is asked until they do, and raises if it gives up."""
        return True

    def validation_metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        return {}

    def _importance(self, batch: Mapping[str, Tensor], log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return each token's truncated importance weight, and the metrics that all these objectives report."""
        gap = (log_probs.detach() - batch["sampler_log_probs"]) * batch["loss_mask"]
        metrics = {
            "entropy": batch["entropy"].sum(),
            "sampler_gap": gap.abs().sum(),
            "importance_capped": (gap > math.log(self.importance_cap)).sum(),
        }
        return gap.exp().clamp(max=self.importance_cap), metrics


def configure(config: Config, *, answers_per_prompt: int) -> None:
    """Give the dataset the objective's default for `answers_per_prompt`, and turn off what would bias the loss."""
    dataset = settings_of(config)
    if dataset.answers_per_prompt is None:
        dataset.answers_per_prompt = answers_per_prompt
    model = config.model
    # The loss is divided by the whole step's tokens, however the answers are spread over rows and ranks.
    model.calculate_per_token_loss = True
    config.ddp.average_in_collective = False
    # The engine samples without dropout, so the trainer must compute without it.
    model.hidden_dropout = 0.0
    model.attention_dropout = 0.0
    if getattr(config.peft, "dropout", 0):
        config.peft.dropout = 0.0
    # Multi-token prediction would be trained on every answer, however bad.
    if model.mtp_num_layers:
        model.mtp_loss_scaling_factor = 0.0
