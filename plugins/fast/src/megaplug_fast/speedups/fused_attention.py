"""The speedup `fused_attention`."""

from dataclasses import replace

from core_hooks import Config, Footprint
from megaplug_fast.speedups import architecture, layer, rules

_REFUSED = "rotary_interleaved no_rope_freq qk_l2_norm qk_clip"


def _unavailable(config: Config) -> str | None:
    model = config.model
    if reason := rules.refuses(model, _REFUSED):
        return reason
    if model.position_embedding_type == "mrope":
        return "it does not support model.position_embedding_type=mrope"
    if model.attention_output_gate and architecture.head_size(model).bit_count() != 1:
        return "its output gate needs a head size that is a power of two"
    return None


def _memory(config: Config, footprint: Footprint) -> Footprint:
    """The QK norm saves the whole QKV projection, values included. A gate saves that too."""
    model = config.model
    if model.attention_output_gate:
        return footprint.without("head_norms")
    kv_heads = max(model.num_query_groups, model.tensor_model_parallel_size)
    with_values = 1 + kv_heads / (model.num_attention_heads + kv_heads)
    return replace(footprint, kept={**footprint.kept, "head_norms": footprint.kept["head_norms"] * with_values})


SPEEDUP = layer.LayerKind(
    symbol="*",
    part="attention",
    target="megaplug_fast.branches.attention:Attention",
    unavailable=_unavailable,
    recomputed_by={"core_attn"},
    memory=_memory,
).speedup("fused_attention", "Attention layers with one pass each way around the softmax kernel")
