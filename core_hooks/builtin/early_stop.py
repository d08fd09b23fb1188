"""The callback `early_stop`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from core_hooks.api.callback import HOST_METRICS, Callback, Run
from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.types import Config


@dataclass
class EarlyStop(Callback):
    patience: int = 3
    """Stop after this many validations in a row that bring no improvement."""

    min_delta: float = 0.0
    metric: str = "loss"
    mode: Literal["min", "max"] = "min"

    _best: float | None = None
    _since_best: int = 0

    def check(self, config: Config) -> None:
        if self.patience < 1 or not 0 <= self.min_delta < math.inf:
            raise MegaplugError("callbacks.early_stop.patience must be 1 or more, and min_delta 0 or more.")
        if config.validation.eval_iters == 0 or not config.validation.eval_interval:
            raise MegaplugError(
                "early_stop watches validation, and this run has none. Name validation data, and set "
                "validation.eval_iters and validation.eval_interval."
            )

    def on_start(self, run: Run) -> None:
        self._stop_if_stalled(run)

    def on_step(self, run: Run) -> None:
        """Validation has the objective's metrics too, so the first step shows a wrong name."""
        self._require_among(["loss", *(name for name in run.metrics if name not in HOST_METRICS)])

    def _require_among(self, names: Collection[str]) -> None:
        if self.metric not in names:
            hint = suggest(self.metric, names) or f" It has {', '.join(names)}."
            raise MegaplugError(f"callbacks.early_stop.metric={self.metric} is no result of validation.{hint}")

    def on_validation(self, run: Run) -> None:
        results = {name: value for name, value in run.metrics["validation"].items() if isinstance(value, float)}
        self._require_among(results)
        value, sign = results[self.metric], 1 if self.mode == "min" else -1
        if self._best is None or sign * (self._best - value) > self.min_delta:
            self._best, self._since_best = value, 0
        else:
            self._since_best += 1
        self._stop_if_stalled(run)

    def _stop_if_stalled(self, run: Run) -> None:
        if self._since_best >= self.patience:
            run.stop(
                f"validation {self.metric} has not improved on {self._best:.4f} in {self._since_best} validations; "
                "raise callbacks.early_stop.patience to go on"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"watching": [self.metric, self.mode], "best": self._best, "since_best": self._since_best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["watching"] == [self.metric, self.mode]:
            self._best, self._since_best = state["best"], state["since_best"]
