"""The speedup `fused_attention`."""

from core_hooks import Config, Footprint
from megaplug_fast.speedups import layer, rules

_REFUSED = "add_qkv_bias rotary_interleaved no_rope_freq qk_l2_norm multi_latent_attention qk_clip"


def _unavailable(config: Config) -> str | None:
    model = config.model
    if reason := rules.refuses(model, _REFUSED):
        return reason
    gated = (bool(model.attention_output_gate), bool(model.qk_layernorm), model.position_embedding_type == "rope")
    head = model.kv_channels or model.hidden_size // model.num_attention_heads
    if (all(gated) and head.bit_count() == 1) or (not any(gated) and model.position_embedding_type == "none"):
        return None
    return "it knows attention with a gate, query and key norms and rotary positions, or with none of them"


def _memory(config: Config, footprint: Footprint) -> Footprint:
    return footprint.without("head_norms")


SPEEDUP = layer.Kind(
    "*", "attention", "megaplug_fast.layers.attention:Attention", _unavailable, {"core_attn"}, _memory
).speedup("fused_attention", "Attention layers with one pass each way around the softmax kernel")
