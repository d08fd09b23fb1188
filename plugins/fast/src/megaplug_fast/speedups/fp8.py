"""When the fused layers can take their products in FP8."""

from typing import Any

from core_hooks import Config, Machine
from megaplug_fast.speedups import rules

_REFUSED = "fp8_dot_product_attention fp8_multi_head_attention fp8_recipe_attrs fp8_quantizer_factory"


def why_not(machine: Machine, config: Config) -> str | None:
    precision = rules.precision(config)
    if not precision.fp8:
        return None
    if machine.hardware.is_gpu and not machine.has("transformer-engine", ">=2.21"):
        return "it needs Transformer Engine 2.21 for FP8; run `megaplug setup`"
    return _unknown(precision) or needs_wide_parameters(config)


def needs_wide_parameters(config: Config) -> str | None:
    if rules.precision(config).fp8_param or getattr(config.mixed_precision, "fp8_param_gather", False):
        return "it needs mixed_precision.fp8_param_gather=false"
    return None


def keeps_transposes(config: Config) -> bool:
    """Whether the forward pass keeps its products' inputs in FP8, for the weights' gradients."""
    return bool(rules.precision(config).fp8) and config.peft is None


def _unknown(precision: Any) -> str | None:
    recipe = getattr(precision.fp8_recipe, "value", precision.fp8_recipe)
    if (precision.fp8, recipe) != ("hybrid", "tensorwise"):
        lacks = f"FP8 as {precision.fp8} with {recipe} scaling"
    elif not precision.fp8_wgrad:
        lacks = "fp8_wgrad=false"
    else:
        return rules.refuses(precision, _REFUSED, "mixed_precision")
    return f"only Transformer Engine's layers have {lacks}; set mixed_precision=bf16_with_fp8_current_scaling_mixed"
