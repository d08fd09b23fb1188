"""The speedup `fused_gdn`."""

from dataclasses import replace

from core_hooks import Config, Footprint, is_packed
from megaplug_fast.speedups import layer


def _unavailable(config: Config) -> str | None:
    model = config.model
    head_dim = model.linear_key_head_dim
    is_power_of_two = head_dim & (head_dim - 1) == 0
    if head_dim != model.linear_value_head_dim or not is_power_of_two or model.linear_conv_kernel_dim != 4:
        return "it needs key and value heads of one size, a power of two, and a convolution of width 4"
    return None if model.activation_func.__name__ == "silu" else "it needs SiLU"


def _memory(config: Config, footprint: Footprint) -> Footprint:
    """With packed rows, a backend that can save its states for the backward pass does so."""
    states = footprint.working.get("keepable_states")
    if is_packed(config) and states:
        footprint = replace(footprint.without("keepable_states"), kept={**footprint.kept, "states": states})
    return footprint.without("convolution", "output_norm")


SPEEDUP = layer.LayerKind(
    symbol="G",
    part="gdn",
    target="megaplug_fast.branches.gdn:Gdn",
    unavailable=_unavailable,
    recomputed_by={"gdn", "gdn_norm_out"},
    memory=_memory,
    removed_work={"mixing_modules"},
).speedup("fused_gdn", "GDN layers with one pass each way around the gated delta rule")
