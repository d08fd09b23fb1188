"""Find what tells the layers of a GPT apart: sliding windows, and Gemma 4's global heads and shared keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from core_hooks.api.types import ModelConfig


class Variant(NamedTuple):
    """How one layer departs from the widths that the config gives to all."""

    window: int | None = None
    """A query attends to at most this many tokens."""

    shares_kv: bool = False
    """The layer takes its keys and values from an earlier one. Bridge still gives it the weights for its own."""


def layer_variants(model: ModelConfig) -> list[Variant]:
    """Return the variant of each layer of a GPT."""
    first_sharing = model.num_layers - (getattr(model, "num_kv_shared_layers", None) or 0)
    return [Variant(window, index >= first_sharing) for index, window in enumerate(_windows(model))]


def _windows(model: ModelConfig) -> list[int | None]:
    # Gemma's configs have the window's length, and Core's the number of tokens before and after the query.
    size: Any = model.window_size
    if not size:
        return [None] * model.num_layers
    length = size if isinstance(size, int) else size[0] + 1
    return [length if is_sliding and length > 0 else None for is_sliding in _sliding_flags(model)]


def _sliding_flags(model: ModelConfig) -> list[bool]:
    indices = range(model.num_layers)
    pattern: Any = getattr(model, "interleaved_attn_pattern", None)
    if pattern and not isinstance(pattern[0], str):
        # This is a number of sliding layers, and the number of global ones that follow them.
        return [index % max(sum(pattern), 1) < pattern[0] for index in indices]
    pattern = pattern or model.window_attn_skip_freq
    if isinstance(pattern, Sequence):
        sliding = {index for index, kind in enumerate(pattern) if kind in (True, "sliding_attention")}
        return [index in sliding for index in indices]
    return [not pattern or (index + 1) % pattern != 0 for index in indices]
