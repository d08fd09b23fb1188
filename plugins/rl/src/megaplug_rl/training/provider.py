"""Define `config.dataset` for the source `prompts`.

Checkpoints name `PromptsConfig` by its import path, so it must stay in this module.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.bridge.data.packing.config import PackedSequenceSpecs

from core_hooks import Config
from megaplug_rl.training.data import PromptData, open_data  # noqa: F401 - A type comment names PromptData.
from megaplug_rl.training.packing import PackedRows, Sample
from megaplug_rl.training.settings import PromptSettings

_ENDLESS = 2**48
"""Bridge's count of validation rows is too low for a run that has finished, and is then lengthened."""


@dataclass(kw_only=True)
class PromptsConfig(PromptSettings, DatasetProvider):
    dataloader_type: Literal["single", "cyclic", "batch", "external"] | None = "single"
    num_workers: int = 0
    persistent_workers: bool = False

    # Bridge tells every pipeline stage of a row's boundaries only if the dataset has these two fields.
    enable_offline_packing: bool = True
    offline_packing_specs: PackedSequenceSpecs = field(default_factory=PackedSequenceSpecs)

    # These are not fields, so they stay out of run_config.yaml.
    auto_speedups = ("shared_prefixes",)
    opened = None  # type: PromptData | None
    training_rows = None  # type: PackedRows | None
    validation_rows = None  # type: PackedRows | None

    @property
    def multiple(self) -> int:
        """The parallel layout needs each sample to be padded to a multiple of this."""
        return self.offline_packing_specs.pad_seq_to_mult or 1

    def epoch_size(self, config: Config) -> int:
        """Count the rows of one pass over the prompts."""
        return len(open_data(config).train) * config.train.global_batch_size // self.prompts_per_step

    def pack(self, samples: Sequence[Sample], rows: int, dp_size: int) -> PackedRows:
        is_full = self.pad_to_max_length
        return PackedRows(samples, rows, dp_size, seq_length=self.seq_length, multiple=self.multiple, is_full=is_full)

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        training = _CurrentRows(self, "training_rows", context.train_samples)
        validation = _CurrentRows(self, "validation_rows", _ENDLESS) if self.validation_rows else None
        return training, validation, None


@dataclass(frozen=True)
class _CurrentRows:
    """A dataset of the rows that were made last. Its loader has no workers, so it reads nothing ahead of a step."""

    holder: PromptsConfig
    attribute: str
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        rows = getattr(self.holder, self.attribute)
        return rows[index % len(rows)]

    def collate_fn(self, items: Sequence[dict[str, Any]]) -> dict[str, Any]:
        (row,) = items
        return row
