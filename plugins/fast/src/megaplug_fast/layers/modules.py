"""Read Core's and Bridge's modules as the projections and norms that the fused layers compute with."""

from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig
from torch.distributed import ProcessGroup

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.norm import Norm
from megaplug_fast.ops.projection import Adapter, Projection, Split
from megaplug_fast.ops.weights import Dense, ExpertMatrices
from megaplug_fast.step.overlap import may_reduce_early


def norm(module: Any, config: TransformerConfig) -> Norm:
    """Of a norm, or of a linear layer that begins with one."""
    module, _ = upstream.unwrap_adapter(module)
    gain = module.layer_norm_weight if hasattr(module, "layer_norm_weight") else module.weight
    return Norm(gain, config.layernorm_epsilon, float(config.layernorm_zero_centered_gamma))


def projection(module: Any, config: TransformerConfig, group: ProcessGroup, *, column: bool) -> Projection:
    base, adapter = upstream.unwrap_adapter(module)
    split = Split(group, column, config.sequence_parallel) if group.size() > 1 else None
    return Projection(Dense(base.weight), _adapter(adapter), split)


def feed_forward(mlp: Any, config: TransformerConfig, group: ProcessGroup) -> FeedForward:
    first = projection(mlp.linear_fc1, config, group, column=True)
    return FeedForward(first, projection(mlp.linear_fc2, config, group, column=False), upstream.is_swiglu(config))


def expert_layer(module: Any, chunk: Chunk) -> tuple[ExpertMatrices, Adapter | None]:
    base, adapter = upstream.unwrap_adapter(module)
    parameters = [getattr(base, f"weight{index}") for index in range(base.num_gemms)]
    return ExpertMatrices(parameters, may_reduce_early(chunk)), _adapter(adapter)


def _adapter(module: Any) -> Adapter | None:
    return module and Adapter(module.linear_in.weight, module.linear_out.weight, module.alpha / module.dim)
