"""Put the fused forward passes into a model chunk."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.layers import forward


class _Kind(NamedTuple):
    part: str
    class_name: str
    forward: Callable[[Any, Tensor, dict[str, Any]], Tensor]
    kernels: str


_KINDS = {
    "fused_mlp": _Kind("mlp", "MLP", forward.mlp, "norm and activation"),
    "fused_gdn": _Kind("self_attention", "GatedDeltaNet", forward.gdn, "norms, convolution and gates"),
    "fused_attention": _Kind("self_attention", "SelfAttention", forward.attention, "norms, rotation and gate"),
    "fused_mamba": _Kind("mixer", "MambaMixer", forward.mamba, "norm"),
    "fused_experts": _Kind("mlp", "MoELayer", forward.experts, "norm, routing, grouped products and activation"),
}


def install(name: str, chunk: Any) -> None:
    upstream.check()
    kind = _KINDS[name]
    for layer in upstream.hybrid_layers(chunk, kind.part, kind.class_name):
        layer.forward = _Fused(layer, kind)
        if name == "fused_experts":
            layer.mlp.token_dispatcher = None  # so that nothing reports it as having run


def kernels(name: str, chunk: Any) -> list[str]:
    kind = _KINDS[name]
    ran = [layer for layer in upstream.hybrid_layers(chunk, kind.part, kind.class_name) if layer.forward.ran]
    return sorted({"Triton norm" if _only_norms(name, layer) else f"Triton {kind.kernels}" for layer in ran})


def _only_norms(name: str, layer: Any) -> bool:
    if name == "fused_attention":
        return not layer.config.attention_output_gate
    return hasattr(layer, "fused_products")


class _Fused:
    def __init__(self, layer: Any, kind: _Kind) -> None:
        self._layer, self._kind, self._weights, self.ran = layer, kind, list(layer.parameters()), False

    def __call__(self, hidden_states: Tensor, **inputs: Any) -> Any:
        self.ran = True
        upstream.wait_for(self._weights)
        x = hidden_states.flatten(0, 1)
        if not getattr(hidden_states, "needed_by_nobody_else", False):
            x = x.clone()
        output = self._kind.forward(self._layer, x, inputs).view_as(hidden_states)
        output.needed_by_nobody_else = self._layer.config.recompute_granularity is None
        return output if self._kind.part == "mixer" else (output, None)  # as Core's two classes of layer return it
