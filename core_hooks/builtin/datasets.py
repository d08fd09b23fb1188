"""Megatron's indexed and mock pretraining data."""

from pathlib import Path
from typing import Any

from megatron.bridge.training.config import GPTDatasetConfig

from core_hooks import MegaplugError, PreparedData


def pretraining_config() -> GPTDatasetConfig:
    return GPTDatasetConfig(
        seq_length=4096,
        random_seed=1234,
        split="9999,8,2",
        dataloader_type="single",
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )


def refuse_files(config: Any) -> None:
    if config.dataset.data_path or config.dataset.blend or config.dataset.blend_per_split:
        raise MegaplugError("dataset=mock reads no files. Use dataset=indexed to train on them.")


def prepare_mock(config: Any) -> PreparedData:
    return PreparedData(_order(config), ["MOCK DATA: the tokens are generated, so the model learns nothing useful."])


def prepare_indexed(config: Any) -> PreparedData:
    dataset = config.dataset
    blends = [blend for blend in dataset.blend_per_split or [dataset.blend] if blend]
    if not blends:
        raise MegaplugError(
            "This recipe has no training data. Set dataset.data_path=PREFIX (of PREFIX.bin and PREFIX.idx), "
            "or dataset=mock to measure speed on generated tokens."
        )
    prefixes = [prefix for blend in blends for prefix in blend[0]]
    files = [Path(f"{prefix}{suffix}") for prefix in prefixes if "://" not in prefix for suffix in (".bin", ".idx")]
    if missing := [str(file) for file in files if not file.is_file()]:
        raise MegaplugError(f"Missing indexed data: {', '.join(missing)}. Give the path without .bin or .idx.")
    fingerprint = {
        **_order(config),
        "files": [Path(prefix).name for prefix in prefixes],
        "file sizes": [file.stat().st_size for file in files],
        "weights": [blend[1] for blend in blends],
        "split": dataset.split,
    }
    return PreparedData(fingerprint, [f"indexed data: {', '.join(prefixes)}"])


def _order(config: Any) -> dict[str, Any]:
    return {"seed": config.dataset.random_seed, "sequence length": config.dataset.seq_length}
