"""Read Core's and Bridge's modules as the projections and norms that the fused layers compute with."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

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


def norm(module: Any, config: TransformerConfig) -> Norm:
    """Of a norm, or of a linear layer that begins with one."""
    module, _ = upstream.unwrap_adapter(module)
    gain = module.layer_norm_weight if hasattr(module, "layer_norm_weight") else module.weight
    return Norm(gain, config.layernorm_epsilon, float(config.layernorm_zero_centered_gamma))


class Projections:
    """Reads one layer's linear modules, during its first pass: only then does Core say whether it is in FP8."""

    def __init__(self, config: TransformerConfig, chunk: Chunk) -> None:
        self._config, self._chunk = config, chunk
        self.kernels: set[str] = set()
        """For the manifest: the precision of the products, where FP8 is asked for."""

    def linear(self, module: Any, *, column: bool) -> Projection:
        (base, adapter), group = upstream.unwrap_adapter(module), self._chunk.pg_collection.tp
        split = Split(group, column, self._config.sequence_parallel) if group.size() > 1 else None
        weight = base.weight
        weights = Fp8Dense(weight, _changed(base, weight)) if self._take_in_fp8(weight) else dense(weight)
        return Projection(weights, _adapter(adapter), split)

    def feed_forward(self, mlp: Any) -> FeedForward:
        first, second = self.linear(mlp.linear_fc1, column=True), self.linear(mlp.linear_fc2, column=False)
        return FeedForward(first, second, upstream.is_swiglu(self._config))

    def experts(self, module: Any) -> Callable[[Schedule, tuple[int, int]], Projection]:
        """A function of a micro-batch's schedule and fans."""
        base, adapter = upstream.unwrap_adapter(module)
        parameters = [getattr(base, f"weight{index}") for index in range(base.num_gemms)]
        matrices, adapter = ExpertMatrices(parameters, may_reduce_early(self._chunk)), _adapter(adapter)
        if not self._take_in_fp8(parameters[0]):
            return lambda schedule, fans: Projection(Experts(matrices, schedule, fans), adapter)
        copies = Fp8Copies(lambda: matrices.table, _changed(base, parameters[0]))
        return lambda schedule, fans: Projection(Fp8Experts(matrices, schedule, fans, copies), adapter)

    def _take_in_fp8(self, weight: Tensor) -> bool:
        if not upstream.fp8_is_on():
            return False
        fits, sides = can_round(weight), " x ".join(map(str, weight.shape))
        self.kernels.add("FP8 products" if fits else f"BF16 products for {sides}: FP8 needs multiples of {MULTIPLE}")
        return fits


def refuse_stock_products(chunk: Chunk) -> None:
    """Only the fused layers can read a weight that is held in FP8, and they never call its module."""

    def refuse(name: str, module: Any, inputs: Any) -> None:
        raise MegaplugError(f"No fused layer takes {name}, so it cannot be held in FP8. Set base_weights=none.")

    for name, module in chunk.named_modules():
        if any(map(stored, module.parameters(recurse=False))):
            module.register_forward_pre_hook(partial(refuse, name))


def _changed(module: Any, weight: Tensor) -> Callable[[], bool]:
    return partial(upstream.take_first_microbatch, module) if weight.requires_grad else lambda: False


def _adapter(module: Any) -> Adapter | None:
    return module and Adapter(module.linear_in.weight, module.linear_out.weight, module.alpha / module.dim)
