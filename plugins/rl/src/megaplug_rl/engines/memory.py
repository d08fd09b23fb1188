"""Size the engines' caches, and estimate their memory. This imports no torch."""

import contextlib
import math
import os

from core_hooks import Config, EngineMemory, Hardware, MegaplugError

BATCH_TOKENS = {"cpu": 2**15, "cuda": 2**16}
"""In transformers, a batch's KV cache holds at most this many tokens."""

BATCH_ROWS = 128

_VLLM_CACHE_SHARE = 0.2
"""vLLM's cache takes at least this share of the GPU, unless the user sets its size."""

VLLM_CACHE_VARIABLE = "MEGAPLUG_VLLM_CACHE_GIB"

VLLM_BATCH_ROWS = 512
"""vLLM decodes at most this many answers at once."""

VLLM_STAGING_BYTES = 2**28

_GIB = 2**30
_SAMPLING_BYTES_PER_LOGIT = 32
"""With transformers, sampling holds about four FP64 copies of each row's logits."""

VLLM_SLEEPING_GIB = 2.0
"""Its process keeps a CUDA context, its graphs and the staging buffer."""

_VLLM_LOGITS_BYTES = VLLM_BATCH_ROWS * 16
"""For each token of the vocabulary, its sampler holds about four FP32 logits of each of its answers."""

_VLLM_PREFILL_BYTES = 50
"""Prefill's activations take this many bytes, times the tokens and the hidden size. An H100 showed 44 to 50."""


def transformers_memory(config: Config, parameters: int, gpu: Hardware) -> EngineMemory:
    """Count a whole copy of the weights, the KV cache of the largest batch, and that batch's logits."""
    model = config.model
    pattern = getattr(model, "hybrid_layer_pattern", None)
    attention_layers = pattern.count("*") if pattern else model.num_layers
    head_size = model.kv_channels or model.hidden_size // model.num_attention_heads
    cached_per_token = 2 * attention_layers * (model.num_query_groups or model.num_attention_heads) * head_size
    logits = BATCH_ROWS * (model.vocab_size or 0) * _SAMPLING_BYTES_PER_LOGIT
    values = parameters + BATCH_TOKENS["cuda"] * cached_per_token
    return EngineMemory(awake=(values * model.params_dtype.itemsize + logits) / _GIB)


def vllm_memory(config: Config, parameters: int, gpu: Hardware) -> EngineMemory:
    """Count the smallest cache. A larger one takes only memory that the run leaves unused."""
    model = config.model
    gpu_gib = gpu.memory_gib or 0
    weight_bytes = parameters * model.params_dtype.itemsize
    others = vllm_weights_and_activations_gib(weight_bytes, model.vocab_size or 0, model.hidden_size, gpu_gib)
    awake = VLLM_SLEEPING_GIB + others + vllm_cache_gib(gpu_gib)
    return EngineMemory(awake=awake, asleep=VLLM_SLEEPING_GIB)


def vllm_weights_and_activations_gib(weight_bytes: int, vocabulary: int, hidden_size: int, gpu_gib: float) -> float:
    """The activations are those of prefill, and the logits of decoding."""
    # By default, vLLM prefills at most this many tokens at once.
    prefill_tokens = 16384 if gpu_gib >= 70 else 8192
    prefill = _VLLM_PREFILL_BYTES * prefill_tokens * hidden_size
    return (weight_bytes + prefill + _VLLM_LOGITS_BYTES * vocabulary) / _GIB


def vllm_cache_gib(gpu_gib: float) -> float:
    return vllm_chosen_cache_gib() or _VLLM_CACHE_SHARE * gpu_gib


def vllm_chosen_cache_gib() -> float | None:
    """Return the size that the user has set, if any."""
    text = os.environ.get(VLLM_CACHE_VARIABLE)
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise MegaplugError(
        f"{VLLM_CACHE_VARIABLE} is {text!r}. Set it to a number of GiB above 0, such as 8, or unset it."
    )
