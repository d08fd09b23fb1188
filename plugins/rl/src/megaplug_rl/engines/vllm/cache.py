"""Size the cache in which vLLM keeps keys, values and recurrent states. A larger one decodes more answers at once."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from core_hooks import Workload
from megaplug_rl.engines.memory import (
    VLLM_BATCH_ROWS,
    VLLM_SLEEPING_GIB,
    vllm_cache_gib,
    vllm_chosen_cache_gib,
    vllm_weights_and_activations_gib,
)
from megaplug_rl.folders import count_parameters

_GIB = 2**30
_BLOCK_TOKENS = 16
_LEFT_FREE_GIB = 3
"""Of the memory that is free when it starts, an engine that grows leaves this much."""

_HYBRID_PADDING = 1.1
"""vLLM pads a hybrid model's states and layers, so that they fill pages and groups of one size."""

_STATE_SIZES = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"),
)
"""These fields of a config give the shape of one GDN or Mamba layer's state."""


@dataclass(frozen=True)
class Cache:
    size: int
    """It is in bytes."""

    max_sequences: int
    """vLLM decodes at most this many answers at once."""


CPU_CACHE = Cache(size=2**26, max_sequences=VLLM_BATCH_ROWS)


def gpu_cache(folder: str, workload: Workload, itemsize: int, *, free: int, total: int) -> Cache:
    """Start from the size that the memory estimate counts, and grow as far as the workload needs and has room.

    `itemsize` is that of the weights. `free` and `total` are the GPU's bytes.
    """
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    size = vllm_cache_gib(total / _GIB) * _GIB
    needed = _needed_bytes(config, workload, itemsize)
    if needed > size and not vllm_chosen_cache_gib():
        room_gib = min(workload.room_gib, free / _GIB - VLLM_SLEEPING_GIB - _LEFT_FREE_GIB)
        weight_bytes = count_parameters(folder) * itemsize
        others_gib = vllm_weights_and_activations_gib(weight_bytes, config.vocab_size, config.hidden_size, total / _GIB)
        size = max(size, min(needed, (room_gib - others_gib) * _GIB))
    # vLLM refuses more sequences than its cache has recurrent states for.
    sequence_bytes = _state_bytes(config) * sum(_hybrid_layers(config)) or 1
    return Cache(size=int(size), max_sequences=min(VLLM_BATCH_ROWS, max(1, int(size // sequence_bytes))))


def _needed_bytes(config: Any, workload: Workload, itemsize: int) -> float:
    """Estimate the cache that holds a whole batch of answers at their full length."""
    answers = min(VLLM_BATCH_ROWS, workload.prompts * workload.answers_per_prompt)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * getattr(config, "num_key_value_heads", config.num_attention_heads) * head_size * itemsize
    if state_bytes := _state_bytes(config):
        # A hybrid model has no prefix caching. Its attention layers take whole pages, each as large as a state.
        recurrent_layers, attention_layers = _hybrid_layers(config)
        pages = math.ceil((workload.prompt_tokens + workload.answer_tokens) * token_bytes / state_bytes)
        return answers * (recurrent_layers + attention_layers * pages) * state_bytes * _HYBRID_PADDING
    prompts = math.ceil(answers / workload.answers_per_prompt)
    tokens = prompts * workload.prompt_tokens + answers * (workload.answer_tokens + _BLOCK_TOKENS)
    return tokens * token_bytes * config.num_hidden_layers


def _state_bytes(config: Any) -> int:
    """Return the size of one layer's FP32 state for one sequence, or 0 if the model has no such layers."""
    for fields in _STATE_SIZES:
        if getattr(config, fields[0], None):
            return 4 * math.prod(getattr(config, field) for field in fields)
    return 0


def _hybrid_layers(config: Any) -> tuple[int, int]:
    """Count the recurrent layers and the attention layers."""
    kinds = getattr(config, "layer_types", None) or []
    return kinds.count("linear_attention"), kinds.count("full_attention")
