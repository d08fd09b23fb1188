"""The weight format `fp8`."""

from core_hooks import Config, Machine, WeightFormat, lazy
from megaplug_fast.speedups import rules

_SPEEDUPS = {"-": "fused_mlp", "G": "fused_gdn", "*": "fused_attention", "M": "fused_mamba", "E": "fused_experts"}
"""For each symbol of a hybrid layer pattern, the speedup that can read that layer's weights in FP8."""


def _unavailable(machine: Machine, config: Config) -> str | None:
    if not getattr(config.model, "hybrid_layer_pattern", None):
        return "it needs one of Core's hybrid models, such as Qwen3.5 or Nemotron 3 Nano"
    if unknown := _layer_symbols(config) - _SPEEDUPS.keys():
        return f"it does not know the layers {min(unknown)} of model.hybrid_layer_pattern"
    # Before Ada, Triton has no E4M3 type to read.
    return rules.needs_capability(machine, (8, 9), "Ada")


def _layer_symbols(config: Config) -> set[str]:
    """Return the kinds of layer in the decoder and in MTP, without the separators of pipeline stages and MTP depths."""
    model = config.model
    mtp_pattern = getattr(model, "mtp_hybrid_override_pattern", None) if model.mtp_num_layers else None
    return set(model.hybrid_layer_pattern + (mtp_pattern or "")) - set("|/")


FP8 = WeightFormat(
    name="fp8",
    summary="LoRA's frozen matrices in E4M3, with a scale each",
    unavailable=_unavailable,
    needs=lambda config: sorted(_SPEEDUPS[symbol] for symbol in _layer_symbols(config)),
    store=lazy("megaplug_fast.ops.fp8_storage:store"),
    bytes_per_weight=1,
    rounded=lazy("megaplug_fast.ops.fp8_storage:fake_quantize"),
    install=lazy("megaplug_fast.branches.modules:guard_fp8_modules"),
)
