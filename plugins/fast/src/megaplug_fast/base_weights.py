"""The weight formats `fp8` and `nf4`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from core_hooks import Config, Footprint, Machine, ModelConfig, WeightFormat, lazy
from megaplug_fast.activations import activation_of
from megaplug_fast.speedups import architecture, rules

NF4_BLOCK = 32
"""This many consecutive weights of a row share a scale."""

_SPEEDUPS = {"-": "fused_mlp", "G": "fused_gdn", "*": "fused_attention", "M": "fused_mamba", "E": "fused_experts"}
"""For each kind of branch, the speedup that can read its quantized weights."""


def _branch_symbols(model: ModelConfig) -> set[str]:
    """Return the kinds of branch in the decoder and in MTP, without the separators of stages and MTP depths."""
    mtp_pattern = getattr(model, "mtp_hybrid_override_pattern", None) if model.mtp_num_layers else None
    return (architecture.branch_symbols(model) | set(mtp_pattern or "")) - set("|/")


def _needs_fused_branches(model: ModelConfig) -> str | None:
    symbols = _branch_symbols(model)
    if not symbols:
        return "only the fused layers can read it, and they do not know this architecture"
    if architecture.LATENT_ATTENTION in symbols:
        return "only the fused layers can read it, and they do not know latent attention"
    if unknown := symbols - _SPEEDUPS.keys():
        return f"it does not know the layers {min(unknown)} of model.hybrid_layer_pattern"
    return None


def _fp8_unavailable(machine: Machine, config: Config) -> str | None:
    if reason := _needs_fused_branches(config.model):
        return reason
    # Before Ada, Triton has no E4M3 type to read.
    reason = rules.needs_capability(machine, (8, 9), "Ada")
    return reason and f"{reason}; base_weights=nf4 runs from Ampere on"


def _nf4_unavailable(machine: Machine, config: Config) -> str | None:
    if rules.precision(config).fp8:
        return "it does not support FP8 GEMMs; set mixed_precision=bf16_mixed"
    return _needs_fused_branches(config.model) or _needs_whole_blocks(config.model)


def _needs_whole_blocks(model: ModelConfig) -> str | None:
    """If TP cut a block, the layout would change how the weights are rounded."""
    tp_size = model.tensor_model_parallel_size
    for width in _row_parallel_widths(model) if tp_size > 1 else ():
        if width % (tp_size * NF4_BLOCK):
            return f"TP {tp_size} does not cut a layer's {width} inputs into blocks of {NF4_BLOCK}; lower TP"
    return None


def _row_parallel_widths(model: ModelConfig) -> Iterator[int]:
    symbols = _branch_symbols(model)
    if architecture.ATTENTION in symbols:
        yield model.num_attention_heads * architecture.head_size(model)
    if architecture.MLP in symbols:
        yield model.ffn_hidden_size or 0
    if architecture.MOE in symbols:
        yield model.moe_shared_expert_intermediate_size or 0
    if "G" in symbols:
        yield model.linear_num_value_heads * model.linear_value_head_dim
    if "M" in symbols:
        yield model.mamba_num_heads * model.mamba_head_dim if model.mamba_num_heads else 2 * model.hidden_size


def _nf4_memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    """A GEMM's matrix is dequantized whole, for all of a rank's experts at once. The largest is that of fc1."""
    model = config.model
    if footprint.part == "mlp":
        inputs = model.hidden_size
        width = (model.ffn_hidden_size or 0) / model.tensor_model_parallel_size
    elif footprint.part == "moe":
        inputs = model.moe_latent_size or model.hidden_size
        width = (model.moe_ffn_hidden_size or 0) * (model.num_moe_experts or 0) / model.expert_model_parallel_size
    else:
        return footprint
    activation = activation_of(model)
    weights = inputs * width * (2 if activation and activation.gated else 1)
    dequantized = weights * model.params_dtype.itemsize / footprint.tokens
    return replace(footprint, working={**footprint.working, "dequantized": dequantized})


def _weight_format(
    name: str, summary: str, bits: float, unavailable: Callable[[Machine, Config], str | None]
) -> WeightFormat:
    return WeightFormat(
        name=name,
        summary=summary,
        unavailable=unavailable,
        needs=lambda config: sorted(_SPEEDUPS[symbol] for symbol in _branch_symbols(config.model)),
        store=lazy("megaplug_fast.ops.storage:store", name),
        bytes_per_weight=bits / 8,
        rounded=lazy("megaplug_fast.ops.storage:fake_quantize", name),
        install=lazy("megaplug_fast.branches.modules:guard_stored_modules"),
    )


FP8 = _weight_format("fp8", "LoRA's frozen matrices in E4M3, with a scale each", 8, _fp8_unavailable)
NF4 = replace(
    _weight_format("nf4", "LoRA's frozen matrices in 4 bits, as in QLoRA", 4 + 8 / NF4_BLOCK, _nf4_unavailable),
    memory=_nf4_memory,
)
