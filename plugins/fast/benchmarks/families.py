"""A plugin for speed.py: popular models at their released sizes, built from transformers' configs without weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from core_hooks import ModelProvider, hookimpl
from core_hooks.builtin.speedups import BRIDGE_SPEEDUPS  # noqa: TID251


def _widths(hidden: int, layers: int, heads: int, kv_heads: int, head_dim: int, mlp: int, vocab: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "max_position_embeddings": 131072,
    }


_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_GEMMA = {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}

SIZES = {
    "qwen3_1p7b": ("qwen3", _widths(2048, 28, 16, 8, 128, 6144, 151936) | _QWEN_ROPE | {"tie_word_embeddings": True}),
    "qwen3_8b": ("qwen3", _widths(4096, 36, 32, 8, 128, 12288, 151936) | _QWEN_ROPE),
    "qwen3_30b_a3b": ("qwen3_moe", _widths(2048, 48, 32, 4, 128, 6144, 151936) | _QWEN_ROPE | _QWEN_EXPERTS),
    "llama31_8b": ("llama", _widths(4096, 32, 32, 8, 128, 14336, 128256) | {"rope_parameters": _LLAMA_ROPE}),
    "gemma3_12b": ("gemma3_text", _widths(3840, 48, 16, 8, 256, 15360, 262208) | _GEMMA),
    "gpt_oss_20b": ("gpt_oss", _widths(2880, 24, 64, 8, 64, 2880, 201088) | {"num_local_experts": 32}),
    # transformers' defaults for this type are the release's sizes.
    "glm47_flash": ("glm4_moe_lite", {}),
}
"""Each model's `model_type`, and the fields in which it differs from that type's defaults."""


def hf_config(name: str) -> Any:
    import transformers

    model_type, fields = SIZES[name]
    config = transformers.AutoConfig.for_model(model_type, dtype="bfloat16", **fields)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


def build(name: str, folder: str | None) -> Any:
    """Give the model the config that `model=huggingface` gives its release."""
    from megatron.bridge import AutoBridge

    from core_hooks.builtin.huggingface import config_of  # noqa: TID251

    return config_of(AutoBridge.from_hf_config(hf_config(name)))


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    for name in SIZES:
        yield ModelProvider(name=name, build=partial(build, name), speedups=BRIDGE_SPEEDUPS)
