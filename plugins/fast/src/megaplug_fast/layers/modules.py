"""Read Core's and Bridge's modules as the projections and norms that the fused layers compute with."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk, MegaplugError
from megaplug_fast import upstream
from megaplug_fast.kernels.triton.cast import MULTIPLE
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.fp8 import stored
from megaplug_fast.ops.fp8_weights import Fp8Copies, Fp8Dense, Fp8Experts, can_round
from megaplug_fast.ops.norm import Norm
from megaplug_fast.ops.projection import Adapter, Projection, Split
from megaplug_fast.ops.weights import ExpertMatrices, Experts, dense
from megaplug_fast.step.overlap import may_reduce_early

_PROJECTION = re.compile(r"(linear_(qkv|proj|fc1|fc2)|(in|out)_proj)(\.to_wrap)?\.weight\d*$")


def norm(module: Any, config: TransformerConfig) -> Norm:
    """Of a norm, or of a linear layer that begins with one."""
    module, _ = upstream.unwrap_adapter(module)
    gain = module.layer_norm_weight if hasattr(module, "layer_norm_weight") else module.weight
    return Norm(gain, config.layernorm_epsilon, float(config.layernorm_zero_centered_gamma))


def projection(module: Any, config: TransformerConfig, group: ProcessGroup, *, column: bool) -> Projection:
    base, adapter = upstream.unwrap_adapter(module)
    split = Split(group, column, config.sequence_parallel) if group.size() > 1 else None
    weights = Fp8Dense(base.weight, _changed(base, base.weight)) if _in_fp8(base.weight) else dense(base.weight)
    return Projection(weights, _adapter(adapter), split)


def feed_forward(mlp: Any, config: TransformerConfig, group: ProcessGroup) -> FeedForward:
    first = projection(mlp.linear_fc1, config, group, column=True)
    return FeedForward(first, projection(mlp.linear_fc2, config, group, column=False), upstream.is_swiglu(config))


def expert_layer(module: Any, chunk: Chunk) -> Callable[[Schedule, tuple[int, int]], Projection]:
    """A function of a micro-batch's schedule and fans."""
    base, adapter = upstream.unwrap_adapter(module)
    parameters = [getattr(base, f"weight{index}") for index in range(base.num_gemms)]
    matrices, adapter = ExpertMatrices(parameters, may_reduce_early(chunk)), _adapter(adapter)
    if not _in_fp8(parameters[0]):
        return lambda schedule, fans: Projection(Experts(matrices, schedule, fans), adapter)
    copies = Fp8Copies(lambda: matrices.table, _changed(base, parameters[0]))
    return lambda schedule, fans: Projection(Fp8Experts(matrices, schedule, fans, copies), adapter)


def fp8_kernels(layer: Any) -> Iterator[str]:
    """For the manifest, during a pass through the layer."""
    for name, weight in layer.named_parameters() if upstream.fp8_is_on() else ():
        if weight.dim() == 2 and _PROJECTION.search(name):
            sides = " x ".join(map(str, weight.shape))
            yield "FP8 products" if _in_fp8(weight) else f"BF16 products for {sides}: FP8 needs multiples of {MULTIPLE}"


def refuse_stock_products(chunk: Chunk) -> None:
    """Only the fused layers can read a weight that is held in FP8, and they never call its module."""

    def refuse(name: str, module: Any, inputs: Any) -> None:
        raise MegaplugError(f"No fused layer takes {name}, so it cannot be held in FP8. Set base_weights=none.")

    for name, module in chunk.named_modules():
        if any(map(stored, module.parameters(recurse=False))):
            module.register_forward_pre_hook(partial(refuse, name))


def _changed(module: Any, weight: Tensor) -> Callable[[], bool]:
    return partial(upstream.take_first_microbatch, module) if weight.requires_grad else lambda: False


def _in_fp8(weight: Tensor) -> bool:
    return upstream.fp8_is_on() and can_round(weight)


def _adapter(module: Any) -> Adapter | None:
    return module and Adapter(module.linear_in.weight, module.linear_out.weight, module.alpha / module.dim)
