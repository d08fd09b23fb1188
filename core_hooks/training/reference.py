"""Give an objective the starting weights' log-probabilities, which `scoring` has stored."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core_hooks.api.errors import MegaplugError
from core_hooks.runs.scores import Scores
from core_hooks.training.samples import keyed_samples


class Reference:
    def __init__(self, scores: Scores) -> None:
        self.scores = scores
        self.noted: list[tuple[Mapping[str, Any], Tensor]] | None = None
        """While the rows are scored: each of the loader's batches, with its log-probabilities."""

    def note(self, loaded: Mapping[str, Any], batch: Mapping[str, Tensor], log_probs: Tensor) -> Any:
        """Stands in for the objective while the rows are scored."""
        assert self.noted is not None
        self.noted.append((loaded, log_probs))
        return -log_probs.sum(), {}

    def log_probs(self, loaded: Mapping[str, Any]) -> Tensor:
        result = np.zeros(loaded["loss_mask"].shape, np.float32)
        for key, sample in keyed_samples(loaded):
            if key not in self._index:
                raise MegaplugError(
                    f"A sample has no reference log-probabilities in {self.scores.path}. The dataset must give the "
                    "same rows each time that it is read, and all nodes must share the run folder."
                )
            values, start = self._index[key]
            result[sample.row, sample.supervised] = values[start : start + len(sample.supervised)]
        on_host = torch.from_numpy(result)
        return on_host.pin_memory() if loaded["loss_mask"].is_pinned() else on_host

    @cached_property
    def _index(self) -> dict[int, tuple[Any, int]]:
        return self.scores.index()
