"""The speedup `short_attention`."""

from core_hooks import Config, Machine, ModelConfig, Speedup, lazy
from megaplug_fast.speedups import rules

_REFUSED = """
    attention_dropout window_size attn_logit_softcapping qk_clip log_max_attention_logit multi_latent_attention
    apply_query_key_layer_scaling deterministic_mode batch_invariant_mode
"""


def _unavailable(machine: Machine, config: Config) -> str | None:
    model, precision = config.model, rules.precision(config)
    if (machine.hardware.capability or (0, 0)) < (8, 0):
        return "it needs an NVIDIA GPU, Ampere or later"
    if not (precision.bf16 or precision.fp16):
        return "it needs BF16 or FP16; set mixed_precision=bf16_mixed"
    if precision.fp8 and (precision.fp8_dot_product_attention or precision.fp8_multi_head_attention):
        return "it does not support attention in FP8"
    if reason := rules.needs_packing(config) or _needs_known_heads(model):
        return reason
    layout = rules.needs_plain_context_parallelism(config) or _needs_heads_to_deal(model)
    return layout or rules.needs_eager(config) or rules.refuses(model, _REFUSED)


def _needs_known_heads(model: ModelConfig) -> str | None:
    size = model.num_attention_heads and (model.kv_channels or model.hidden_size // model.num_attention_heads)
    if model.softmax_type != "vanilla" or not 0 < size <= 256 or size % 8:
        return "it needs a plain softmax and a head size up to 256 that divides by 8"
    return None


def _needs_heads_to_deal(model: ModelConfig) -> str | None:
    tensor, context = model.tensor_model_parallel_size, model.context_parallel_size
    keys = max((model.num_query_groups or model.num_attention_heads) // tensor, 1)
    uneven = model.num_attention_heads // tensor % context or (keys % context and context % keys)
    return f"it cannot deal the heads out to {context} context-parallel ranks" if uneven else None


SPEEDUP = Speedup(
    name="short_attention",
    summary="PyTorch's FlashAttention for rows whose samples have at most 1,024 tokens",
    unavailable=_unavailable,
    install=lazy("megaplug_fast.layers.short_attention:install"),
    kernels=lazy("megaplug_fast.layers.short_attention:kernels"),
    bypasses=("attention.softmax",),
)
