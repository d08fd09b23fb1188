"""Group relative policy optimization (GRPO): an answer's advantage is its reward relative to its prompt's others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from core_hooks import Config, Engine, MegaplugError, Run
from megaplug_rl.rollouts import Group
from megaplug_rl.training.data import model_folder
from megaplug_rl.training.on_policy import OnPolicyObjective, TokenColumns
from megaplug_rl.training.settings import settings_of

_STD_EPSILON = 1e-4
_MIN_PROMPTS_FOR_ERROR = 10
"""A few prompts may all score alike by chance, and their standard error would then be 0."""


@dataclass
class Grpo(OnPolicyObjective):
    """The user sets these fields as `objective.NAME`."""

    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    beta: float = 0.0
    """This weighs the KL divergence from the starting weights. At 0 they are not loaded."""

    max_tied_steps: int = 20
    """The run stops if it begins with this many steps in which no prompt's answers differ in their reward."""

    def check(self, config: Config) -> None:
        super().check(config)
        if not 0 <= self.beta < math.inf:
            raise MegaplugError(f"objective.beta must be 0 or more, not {self.beta}.")
        if settings_of(config).answers_per_prompt < 2:
            raise MegaplugError("GRPO compares a prompt's answers, so dataset.answers_per_prompt must be 2 or more.")

    def metric_names(self) -> list[str]:
        return [*super().metric_names(), *(["kl"] if self.beta else [])]

    def second_model(self, config: Config) -> str | None:
        return model_folder(config) if self.beta else None

    @property
    def has_reference(self) -> bool:
        return bool(self.beta)

    def other_models(self, parameters: int) -> list[int]:
        return [parameters] if self.beta else []

    def token_columns(
        self, engine: Engine, config: Config, prompts: list[Any], answers: list[Any]
    ) -> list[TokenColumns]:
        return [{"reference_log_probs": each.log_probs} for each in engine.score(prompts, answers, self.temperature, 0)]

    def sample_columns(
        self, groups: Sequence[Group], config: Config, *, is_validation: bool
    ) -> Mapping[str, np.ndarray]:
        rewards = np.array([group.grades.totals for group in groups])  # [prompts, answers]
        lengths = np.array([len(answer.tokens) for group in groups for answer in group.answers])
        # The host divides the loss by the number of tokens. These weights turn that into the other averages.
        mean_over_answers = lengths.mean() / lengths
        if is_validation:
            return {"validation_rewards": rewards.flatten() * mean_over_answers}
        weights = {
            "dapo": np.ones(len(lengths)),
            "grpo": mean_over_answers,
            "dr_grpo": np.full(len(lengths), lengths.mean() / settings_of(config).max_answer_tokens),
        }
        return {"advantages": self._advantages(rewards).flatten(), "loss_weights": weights[self.loss]}

    def has_signal(self, groups: Sequence[Group], run: Run) -> bool:
        if any(len(set(group.grades.totals)) > 1 for group in groups):
            return True
        steps = run.step + 1
        if steps < min(self.max_tied_steps, run.config.train.train_iters):
            return False
        first = groups[0].describe(0)
        limit = "objective.max_tied_steps" if steps < run.config.train.train_iters else "train.train_iters"
        raise MegaplugError(
            f"In {steps} steps, each prompt's answers all got the same reward, so GRPO has learned nothing. "
            f"{first['record']} got {first['reward']:g} for {first['answer'][-200:]!r}. Try the reward with `megaplug "
            f"eval`, or raise dataset.max_answer_tokens, dataset.answers_per_prompt or {limit}."
        )

    def validation_metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """With the mean reward's standard error, export can tell a ruined model from chance."""
        rewards = np.array([total for group in groups for total in group.grades.totals])
        if len(rewards) < _MIN_PROMPTS_FOR_ERROR:
            return {}
        return {"loss_standard_error": float(rewards.std(ddof=1)) / math.sqrt(len(rewards))}

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        centred = rewards - rewards.mean(1, keepdims=True)
        if self.scale_rewards == "none":
            return centred
        axis = 1 if self.scale_rewards == "group" else None
        return centred / (rewards.std(axis, ddof=1, keepdims=True) + _STD_EPSILON)

    def __call__(self, batch: Mapping[str, Tensor], log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Every tensor is [rows, tokens]. A column with a value for each answer has it at each of its tokens."""
        mask = batch["loss_mask"]
        importance, metrics = self._importance(batch, log_probs)
        # The value of this is 1, and its gradient is that of the log-probability.
        ratio = (log_probs - log_probs.detach()).exp()
        kl_term: Tensor | float = 0.0
        if self.beta:
            log_ratio = batch["reference_log_probs"] - log_probs
            # This is the k3 estimate. With `ratio`, its gradient is an unbiased estimate of the KL's too.
            kl = (log_ratio.exp() - log_ratio - 1) * ratio
            metrics["kl"] = (kl * mask).sum()
            kl_term = self.beta * kl

        if "validation_rewards" in batch:
            # The training loss says nothing about the model's quality, and the host keeps the step with the least loss.
            return -(batch["validation_rewards"] * mask).sum(), metrics
        losses = kl_term - batch["advantages"] * importance * ratio
        return (losses * batch["loss_weights"] * mask).sum(), metrics
