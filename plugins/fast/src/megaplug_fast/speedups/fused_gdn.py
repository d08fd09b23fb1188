"""The speedup `fused_gdn`."""

from dataclasses import replace

from core_hooks import Config, Footprint, is_packed
from megaplug_fast.speedups import layer


def _unavailable(config: Config) -> str | None:
    model = config.model
    size = model.linear_key_head_dim
    if size != model.linear_value_head_dim or size & (size - 1) or model.linear_conv_kernel_dim != 4:
        return "it needs key and value heads of one size, a power of two, and a convolution of width 4"
    return None if model.activation_func.__name__ == "silu" else "it needs SiLU"


def _memory(config: Config, footprint: Footprint) -> Footprint:
    """For packed rows, a backend that can keep its states does."""
    if is_packed(config) and (states := footprint.working.get("keepable_states")):
        footprint = replace(footprint.without("keepable_states"), kept={**footprint.kept, "states": states})
    return footprint.without("convolution", "output_norm")


SPEEDUP = layer.Kind(
    "G", "gdn", "megaplug_fast.layers.gdn:Gdn", _unavailable, {"gdn", "gdn_norm_out"}, _memory, {"mixing_modules"}
).speedup("fused_gdn", "GDN layers with one pass each way around the gated delta rule")
