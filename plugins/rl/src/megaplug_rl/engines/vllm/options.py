"""Choose the arguments of vLLM's `LLM`."""

from typing import Any

from megaplug_rl.engines.vllm.cache import Cache

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448)
"""A decoding step is captured in a CUDA graph for each of these numbers of answers, and for the largest batch."""


def llm_options(cache: Cache, *, is_gpu: bool) -> dict[str, Any]:
    # Graphs for decoding need no torch.compile, which would add minutes to the start.
    graphs = {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [
            *(size for size in _GRAPH_SIZES if size < cache.max_sequences),
            cache.max_sequences,
        ],
    }
    return {
        "skip_tokenizer_init": True,
        "language_model_only": True,
        # A folder's own settings, such as a repetition penalty, would change the distribution that is sampled.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": -1,
        # This is the model's own limit, or what the cache holds if that is less.
        "max_model_len": -1,
        "max_num_seqs": cache.max_sequences,
        "kv_cache_memory_bytes": cache.size,
        # With a fixed cache, vLLM only checks that this share is free.
        "gpu_memory_utilization": 0.01,
        "enable_sleep_mode": is_gpu,
        # The alternative is FlashInfer's, which compiles with nvcc at its first use.
        "gdn_prefill_backend": "triton",
        **({"compilation_config": graphs} if is_gpu else {"enforce_eager": True}),
    }
