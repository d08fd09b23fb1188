"""Refuse samples that reach beyond the positions for which the starting weights were trained."""

import math
import re
from collections.abc import Collection, Iterator

from core_hooks.api.records import PreparedData
from core_hooks.api.types import Config
from core_hooks.request import hub

_ROPE_SCALING_KEY = re.compile(r"model\.(rotary_base|seq_len_interpolation_factor|\w*(rope|rotary)_scaling\w*)")


def trained_positions(config: Config) -> int | None:
    """Return the context length of the starting weights, if they come from a Hugging Face folder that states it."""
    return model_positions(config.checkpoint.pretrained_checkpoint)


def model_positions(folder: str) -> int | None:
    """Return the context length that a Hugging Face folder states, if it does."""
    if not hub.is_model_folder(folder):
        return None
    stored = hub.read_config(folder)
    text = stored.get("text_config", stored)
    positions = text.get("max_position_embeddings")
    # Qwen's instructions for YaRN add its factor, and leave max_position_embeddings as it was.
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if positions and rope.get("rope_type", rope.get("type")) == "yarn":
        scaled = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or positions)
        return max(positions, int(scaled))
    return positions


def position_problems(config: Config, data: PreparedData, given: Collection[str]) -> Iterator[str]:
    longest = data.longest_sample or _length_of_joined_rows(config)
    if longest and (positions := exceeded_positions(config, longest, given)):
        yield (
            f"The data has samples of up to {longest:,} tokens, and the model was trained for {positions:,} positions. "
            f"Lower the sequence length to {positions}. Or {how_to_extend(config, positions, longest)}."
        )


def exceeded_positions(config: Config, length: int, given: Collection[str]) -> int | None:
    """Return the model's context length if `length` exceeds it.

    `given` has the keys of the user's overrides. If one of them scales RoPE, any length is accepted.
    """
    positions = None if any(map(_ROPE_SCALING_KEY.fullmatch, given)) else trained_positions(config)
    return positions if positions and length > positions else None


def how_to_extend(config: Config, positions: int, longest: int) -> str:
    """Return the end of a sentence, which says how the model could take `longest` tokens."""
    factor = math.ceil(longest / positions)
    edits = f"set max_position_embeddings to {factor * positions}"
    if config.model.position_embedding_type in ("rope", "yarn", "mrope"):
        base = config.model.rotary_base
        name = "rope_theta"
        if isinstance(base, list | tuple):
            # A model with sliding-window layers lists their base first, and the base of full attention last.
            base = base[-1]
            name = "the rope_theta of full attention"
        edits += f", and scale RoPE by setting {name} to {factor * base:.0f}"
    return f"train a copy of {config.checkpoint.pretrained_checkpoint} in whose config.json you {edits}"


def _length_of_joined_rows(config: Config) -> int | None:
    """Return the row length if positions run on across documents, as they do in Megatron's pretraining rows."""
    dataset = config.dataset
    resets_positions = getattr(dataset, "reset_position_ids", True) or getattr(dataset, "inter_document_masking", False)
    return None if resets_positions or dataset.mock else config.model.seq_length
