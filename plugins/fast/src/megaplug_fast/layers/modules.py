"""Read Core's and Bridge's modules as the projections and norms that the fused layers compute with."""

from functools import partial
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig
from torch.distributed import ProcessGroup

from core_hooks import Chunk, MegaplugError
from megaplug_fast import upstream
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.fp8 import stored
from megaplug_fast.ops.norm import Norm
from megaplug_fast.ops.projection import Adapter, Projection, Split
from megaplug_fast.ops.weights import ExpertMatrices, dense
from megaplug_fast.step.overlap import may_reduce_early


def norm(module: Any, config: TransformerConfig) -> Norm:
    """Of a norm, or of a linear layer that begins with one."""
    module, _ = upstream.unwrap_adapter(module)
    gain = module.layer_norm_weight if hasattr(module, "layer_norm_weight") else module.weight
    return Norm(gain, config.layernorm_epsilon, float(config.layernorm_zero_centered_gamma))


def projection(module: Any, config: TransformerConfig, group: ProcessGroup, *, column: bool) -> Projection:
    base, adapter = upstream.unwrap_adapter(module)
    split = Split(group, column, config.sequence_parallel) if group.size() > 1 else None
    return Projection(dense(base.weight), _adapter(adapter), split)


def feed_forward(mlp: Any, config: TransformerConfig, group: ProcessGroup) -> FeedForward:
    first = projection(mlp.linear_fc1, config, group, column=True)
    return FeedForward(first, projection(mlp.linear_fc2, config, group, column=False), upstream.is_swiglu(config))


def expert_layer(module: Any, chunk: Chunk) -> tuple[ExpertMatrices, Adapter | None]:
    base, adapter = upstream.unwrap_adapter(module)
    parameters = [getattr(base, f"weight{index}") for index in range(base.num_gemms)]
    return ExpertMatrices(parameters, may_reduce_early(chunk)), _adapter(adapter)


def refuse_stock_products(chunk: Chunk) -> None:
    """Only the fused layers can read a weight that is held in FP8, and they never call its module."""

    def refuse(name: str, module: Any, inputs: Any) -> None:
        raise MegaplugError(f"No fused layer takes {name}, so it cannot be held in FP8. Set base_weights=none.")

    for name, module in chunk.named_modules():
        if any(map(stored, module.parameters(recurse=False))):
            module.register_forward_pre_hook(partial(refuse, name))


def _adapter(module: Any) -> Adapter | None:
    return module and Adapter(module.linear_in.weight, module.linear_out.weight, module.alpha / module.dim)
