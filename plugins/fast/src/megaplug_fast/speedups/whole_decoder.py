"""What `cuda_graphs` and `shared_prefixes` have in common. Both wrap the decoder, and need every branch of it fused."""

from dataclasses import replace

from core_hooks import Config, Footprint, Machine, ModelConfig
from megaplug_fast.speedups import architecture, fused_attention, fused_experts, fused_gdn, fused_mamba, fused_mlp

_FUSED_LAYERS = {
    architecture.ATTENTION: fused_attention,
    architecture.LATENT_ATTENTION: fused_attention,
    architecture.MLP: fused_mlp,
    architecture.MOE: fused_experts,
    "G": fused_gdn,
    "M": fused_mamba,
}


def needs_fused_layers(machine: Machine, config: Config) -> str | None:
    symbols = architecture.branch_symbols(config.model)
    if not symbols:
        return "it does not know the layers of this architecture"
    for speedup in (module.SPEEDUP for symbol, module in _FUSED_LAYERS.items() if symbol in symbols):
        if reason := speedup.unavailable(machine, config):
            return f"it needs {speedup.name}, and {reason}"
    return None


def with_copied_output(model: ModelConfig, attention: Footprint) -> Footprint:
    """Add a second copy of attention's output. The kernel saves the original, and the output projection the copy."""
    channels = model.num_attention_heads * architecture.head_size(model) / model.tensor_model_parallel_size
    heads = attention.kept["heads"] + channels * model.params_dtype.itemsize
    return replace(attention, kept={**attention.kept, "heads": heads})
