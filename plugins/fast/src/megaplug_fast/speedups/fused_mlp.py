"""The speedup `fused_mlp`."""

from core_hooks import Config, Footprint
from megaplug_fast.speedups import fp8, layer


def _memory(config: Config, footprint: Footprint) -> Footprint:
    """It keeps the activation's input. With `fused_products` it keeps the gate and the result, which are as large."""
    return footprint.without("activation", *[] if fp8.keeps_transposes(config) else ["second_input"])


SPEEDUP = layer.Kind(
    "-", "mlp", "megaplug_fast.layers.mlp:Mlp", layer.needs_known_activation, {"mlp"}, _memory
).speedup("fused_mlp", "Dense MLP layers with the residual, norm, activation and adapters fused")
