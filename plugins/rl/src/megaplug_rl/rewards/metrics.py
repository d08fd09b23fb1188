"""Collect the numbers that a reward reports through `log_metric`."""

import math
from collections.abc import Collection

from core_hooks import HOST_METRICS, MegaplugError

_TAKEN_NAMES = {
    *HOST_METRICS,
    # Bridge calls its loss this.
    "lm loss",
    # This plugin's rollouts and objectives report these.
    *("reward", "answer_tokens", "cut_off", "tied_groups"),
    *("handover_seconds", "rollout_seconds", "generation_seconds"),
    *("entropy", "sampler_gap", "importance_capped", "kl", "loss_standard_error", "prompt_rewards"),
}


def log_metric(metrics: dict[str, list[float]], rewards: Collection[str], name: str, value: float) -> None:
    if name in _TAKEN_NAMES or name in (f"reward_{reward}" for reward in rewards):
        raise MegaplugError(f"It logs a metric named {name!r}, as one of a run's own is. Rename it.")
    # One NaN would spoil the mean, and JSON cannot hold it.
    if math.isfinite(value := float(value)):
        metrics.setdefault(str(name), []).append(value)
