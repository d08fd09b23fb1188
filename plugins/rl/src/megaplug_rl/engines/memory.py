"""Size the engines' caches, and estimate their memory. This imports no torch."""

from core_hooks import Config, EngineMemory, Hardware

BATCH_TOKENS = {"cpu": 2**15, "cuda": 2**16}
"""In transformers, a batch's KV cache holds at most this many tokens."""

BATCH_ROWS = 128

VLLM_CACHE_SHARE = 0.2
"""vLLM's KV cache takes this share of the GPU. A size from the free memory would miss Adam's states before step 1."""

VLLM_BATCH_ROWS = 512
"""vLLM decodes at most this many answers at once."""

VLLM_STAGING_BYTES = 2**28

_GIB = 2**30
_SAMPLING_BYTES_PER_LOGIT = 32
"""With transformers, sampling holds about four FP64 copies of each row's logits."""

_VLLM_SLEEPING_GIB = 2.0
"""Its process keeps a CUDA context, its graphs and the staging buffer."""

_VLLM_LOGITS_BYTES = VLLM_BATCH_ROWS * 16
"""For each token of the vocabulary, its sampler holds about four FP32 logits of each of its answers."""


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
    model = config.model
    weights_and_logits = parameters * model.params_dtype.itemsize + _VLLM_LOGITS_BYTES * (model.vocab_size or 0)
    cache = VLLM_CACHE_SHARE * (gpu.memory_gib or 0)
    return EngineMemory(awake=_VLLM_SLEEPING_GIB + cache + weights_and_logits / _GIB, asleep=_VLLM_SLEEPING_GIB)
