"""Refuse packed rows for a model whose layers cannot keep a row's samples apart."""

from collections.abc import Iterator

from core_hooks.api.config import is_packed
from core_hooks.api.types import Config
from core_hooks.upstream.tree import read

TRAIN_PADDED = "Train on padded rows, with dataset.enable_offline_packing=false and no other packing."


def packed_model_problems(config: Config) -> Iterator[str]:
    if is_packed(config) and type(config.model).__name__.startswith("FalconH1"):
        yield f"Bridge's Falcon-H1 takes no packed rows. {TRAIN_PADDED}"


def packed_attention_problems(config: Config) -> Iterator[str]:
    """Call this once the backends are chosen, since each of them sets the field."""
    if is_packed(config) and read(config, "model.attention_backend.name") == "local":
        yield "Core's own attention, model.attention_backend=local, takes no packed rows. Set it to auto."
