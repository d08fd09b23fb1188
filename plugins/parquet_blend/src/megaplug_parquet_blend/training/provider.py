"""`cfg.dataset`. This is the only module of the blend that touches Bridge."""

from dataclasses import dataclass, field
from typing import Any, Literal

from core_hooks import Config, MegaplugError, Seam, require_seams
from megaplug_parquet_blend.kinds import RecordKind, kind_named
from megaplug_parquet_blend.training.prepare import Data, Run, open_data
from megaplug_parquet_blend.training.settings import Settings

require_seams(
    "megaplug-parquet-blend",
    [
        Seam("megatron.bridge.data.base:DatasetProvider.build_datasets", "handing datasets to the training loop"),
        Seam("megatron.bridge.data.packing.config:PackedSequenceSpecs", "telling every pipeline stage of packed rows"),
    ],
)

from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider  # noqa: E402
from megatron.bridge.data.packing.config import PackedSequenceSpecs  # noqa: E402


@dataclass(kw_only=True)
class ParquetBlendConfig(Settings, DatasetProvider):
    dataloader_type: Literal["single", "cyclic", "batch", "external"] | None = "single"
    offline_packing_specs: PackedSequenceSpecs | None = field(default_factory=PackedSequenceSpecs)

    opened = None  # What `prepare` opened. Not a field, so it stays out of run_config.yaml.

    @staticmethod
    def default_specs() -> PackedSequenceSpecs:
        return PackedSequenceSpecs()

    def epoch_size(self, cfg: Config) -> int:
        """The samples of one pass over the blend: rows or, without offline packing, conversations."""
        return open_data(cfg).blend.size

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, ...]:
        tokenizer = context.tokenizer
        if self.opened and self.opened.seq_length != self.seq_length:
            raise MegaplugError(
                f"dataset.seq_length is now {self.seq_length}, and the data was opened for {self.opened.seq_length}. "
                "Give load_recipe model.seq_length=N, or call blend_dataset after the change."
            )
        # Under plain Bridge nothing has called `prepare`, and the context is all that is known of the run.
        data = self.opened or Data(self, Run(_name(tokenizer), getattr(tokenizer, "vocab_size", None)))
        return data.datasets(_pad_id(tokenizer), context.train_samples, context.valid_samples)


@dataclass(kw_only=True)
class GroupedBlendConfig(ParquetBlendConfig):
    record_kind: str

    def grouping(self) -> RecordKind:
        if not isinstance(kind := kind_named(self.record_kind), RecordKind):
            raise MegaplugError(f"dataset.record_kind follows the dataset source. For {kind}, use parquet_blend.")
        return kind


def default_config(kind: RecordKind | None) -> ParquetBlendConfig:
    return GroupedBlendConfig(record_kind=kind.name) if kind else ParquetBlendConfig()


def _name(tokenizer: Any) -> str | None:
    is_hugging_face = getattr(tokenizer, "library", None) == "huggingface"
    return str(tokenizer.path) if is_hugging_face else None


def _pad_id(tokenizer: Any) -> int:
    ids = (getattr(tokenizer, name, None) for name in ("eos_id", "eod"))
    return next((value for value in ids if value is not None), 0)
