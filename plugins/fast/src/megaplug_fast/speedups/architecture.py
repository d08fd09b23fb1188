"""Which branches a model has, as far as its config tells. The fused layers are offered only for models known here."""

from typing import Any, cast

from core_hooks import ModelConfig

ATTENTION = "*"
MLP = "-"
MOE = "E"
LATENT_ATTENTION = "+"

_GEMMA_3 = "Gemma3ModelProvider"
_GPT_CONFIGS = ("BridgeGPTModelConfig", "GPTModelProvider", "MLAModelProvider", _GEMMA_3)
"""Bridge's classes that build Core's own `GPTModel`. A subclass may build anything, so it does not count."""

_LAYER_SPECS = (
    "default_layer_spec",
    "transformer_engine_layer_spec",
    "get_gpt_decoder_block_spec",
    "get_deepseek_decoder_block_spec",
    "gemma3_layer_spec",
)
"""These functions make Core's own `TransformerLayer`, from modules that the fused layers can read."""


def branch_symbols(model: ModelConfig) -> set[str]:
    """Return the kinds of branch, as their symbols in `hybrid_layer_pattern`. An unknown architecture has none."""
    if pattern := getattr(model, "hybrid_layer_pattern", None):
        return set(pattern)
    if not is_known_gpt(model):
        return set()
    symbols = {LATENT_ATTENTION if model.multi_latent_attention else ATTENTION}
    if model.num_moe_experts:
        symbols.add(MOE)
    frequency = model.moe_layer_freq
    every_layer_has_experts = frequency == 1 if isinstance(frequency, int) else all(frequency)
    if not (model.num_moe_experts and every_layer_has_experts):
        symbols.add(MLP)
    return symbols


def is_known_gpt(model: ModelConfig) -> bool:
    if type(model).__name__ not in _GPT_CONFIGS:
        return False
    other_layers = ("experimental_attention_variant", "use_transformer_engine_full_layer_spec", "is_vision_language")
    if any(getattr(model, field, None) for field in other_layers):
        return False
    spec = model.transformer_layer_spec
    # Bridge binds some of these functions' arguments with `functools.partial`.
    function = getattr(spec, "func", spec)
    return spec is None or getattr(function, "__name__", None) in _LAYER_SPECS


def has_post_norms(model: ModelConfig) -> bool:
    """Say whether each branch's result is normed before it is added to the residual."""
    return type(model).__name__ == _GEMMA_3


def head_size(model: ModelConfig) -> int:
    """Return the size of a query head, or 0 for a model that has none."""
    if model.multi_latent_attention:
        latent = cast(Any, model)
        return latent.qk_head_dim + latent.qk_pos_emb_head_dim
    if not model.num_attention_heads:
        return 0
    return model.kv_channels or model.hidden_size // model.num_attention_heads
