"""The speedup `short_attention`."""

from typing import Any, cast

from core_hooks import Config, Machine, ModelConfig, Speedup, lazy
from megaplug_fast.speedups import architecture, rules

_REFUSED = """
    attention_dropout attn_logit_softcapping qk_clip log_max_attention_logit apply_query_key_layer_scaling
    deterministic_mode batch_invariant_mode
"""
_REFUSED_IN_OTHER_MODELS = "window_size multi_latent_attention"
"""An architecture that the fused layers do not know may have attention modules of its own for these."""


def has_own_kernels(machine: Machine, head_dim: int) -> bool:
    """Say whether the plugin's Triton kernels take these heads. They have run only on Hopper."""
    return machine.hardware.capability == (9, 0) and head_dim in (64, 128) and not rules.needs_triton(machine)


def _unavailable(machine: Machine, config: Config) -> str | None:
    model = config.model
    precision = rules.precision(config)
    if (machine.hardware.capability or (0, 0)) < (8, 0):
        return "it needs an NVIDIA GPU, Ampere or later"
    if not (precision.bf16 or precision.fp16):
        return "it needs BF16 or FP16; set mixed_precision=bf16_mixed"
    if precision.fp8 and (precision.fp8_dot_product_attention or precision.fp8_multi_head_attention):
        return "it does not support attention in FP8"
    return (
        rules.needs_packing(config)
        or _needs_known_heads(machine, model)
        or rules.needs_plain_context_parallelism(config)
        or _needs_heads_divisible_by_cp(model)
        or rules.needs_eager(config)
        or rules.refuses(model, _REFUSED)
        or (None if architecture.is_known_gpt(model) else rules.refuses(model, _REFUSED_IN_OTHER_MODELS))
    )


def _needs_known_heads(machine: Machine, model: ModelConfig) -> str | None:
    head_dim = architecture.head_size(model)
    if model.multi_latent_attention and head_dim != cast(Any, model).v_head_dim:
        return "it needs keys and values of one head size"
    if not 0 < head_dim <= 256 or head_dim % 8:
        return "it needs a head size up to 256 that divides by 8"
    if model.softmax_type != "vanilla" and not has_own_kernels(machine, head_dim):
        return "it has attention sinks only on Hopper, for heads of 64 or 128"
    return None


def _needs_heads_divisible_by_cp(model: ModelConfig) -> str | None:
    """The query heads must divide among the CP ranks. The key heads must too, or each be shared by as many ranks."""
    tp_size = model.tensor_model_parallel_size
    cp_size = model.context_parallel_size
    query_heads = model.num_attention_heads // tp_size
    key_heads = max((model.num_query_groups or model.num_attention_heads) // tp_size, 1)
    if query_heads % cp_size == 0 and (key_heads % cp_size == 0 or cp_size % key_heads == 0):
        return None
    return f"it cannot divide the heads among {cp_size} context-parallel ranks"


SPEEDUP = Speedup(
    name="short_attention",
    summary="FlashAttention for rows whose samples have at most 1,024 tokens",
    unavailable=_unavailable,
    install=lazy("megaplug_fast.branches.short_attention:install"),
    kernels=lazy("megaplug_fast.branches.short_attention:kernels"),
    bypasses=("attention.softmax",),
)
