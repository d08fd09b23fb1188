"""Average an objective over a step's samples, though Core divides by tokens.

Reporting samples as tokens would do that too, but would multiply the routers' and MTP's losses by a sample's length.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.utils import unwrap_model
from torch import Tensor

from core_hooks.api.types import Config
from core_hooks.training.samples import samples_of


class SampleMean:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._waiting: deque[dict[str, Any]] = deque()
        self._tokens = self._samples = self._shares = 1.0

    def reading_ahead(self, batches: Any, model: Any) -> Iterator[dict[str, Any]]:
        """The last stage reads all of a step's micro-batches before the first, to count what they hold."""
        chunk = unwrap_model(model)
        if not (model.training and chunk.post_process):
            return batches
        if not self._waiting:
            self._waiting.extend(next(batches) for _ in range(get_num_microbatches()))
            self._count(chunk.pg_collection)
        return iter(self._waiting.popleft, None)

    def factor(self, tokens: Tensor) -> Tensor | float:
        """For the summed loss of a micro-batch, of which this rank has `tokens` supervised ones."""
        if self._config.model.calculate_per_token_loss:
            return self._tokens / self._samples
        return tokens.clamp(min=1) * (self._shares / self._samples)

    def _count(self, groups: Any) -> None:
        counts = [
            sum(float(batch["loss_mask"].sum()) for batch in self._waiting),
            sum(1.0 for batch in self._waiting for _ in samples_of(batch)),
        ]
        if groups.dp.size() > 1:
            totals = torch.tensor(counts, dtype=torch.float64, device="cuda")
            torch.distributed.all_reduce(totals, group=groups.dp)
            counts = totals.tolist()
        self._tokens, self._samples = counts[0], max(counts[1], 1)
        self._shares = len(self._waiting) * groups.dp_cp.size()
