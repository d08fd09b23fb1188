"""Estimate the bytes that one rank needs for its weights, their gradients and the optimizer's state."""

from collections.abc import Sequence
from dataclasses import dataclass

from core_hooks.api.footprint import FP32
from core_hooks.api.layout import Parallel
from core_hooks.api.types import Config
from core_hooks.estimate.memory.parameters import ParameterGroup


@dataclass(frozen=True)
class StateBytes:
    weights: float
    gradients: float
    optimizer: float
    during_step: float
    """The optimizer makes FP32 copies of 16-bit gradients, which live only during its step."""

    offloaded: float
    """An offloaded optimizer and embedding keep this much in CPU memory."""


def state_bytes(config: Config, parallel: Parallel, groups: Sequence[ParameterGroup]) -> StateBytes:
    weight_size = config.model.params_dtype.itemsize
    gradient_size = FP32 if config.ddp.grad_reduce_in_fp32 else weight_size
    owned = owned_parameters(config, parallel, groups)
    fraction = offload_fraction(config)
    owned_on_gpu = owned * (1 - fraction)
    copies_gradients = gradient_size < FP32 and not _uses_configured_dtypes(config)
    pinned = sum(_pinned_bytes(group.count * weight_size) for group in groups if group.is_offloaded)
    return StateBytes(
        weights=sum(group.count * (group.element_size or weight_size) for group in groups if not group.is_offloaded),
        gradients=gradient_size * sum(group.count for group in groups if group.is_trainable),
        optimizer=owned_on_gpu * _optimizer_bytes_per_parameter(config),
        during_step=owned_on_gpu * FP32 if copies_gradients else 0,
        # Beside the moments, the CPU holds the master weight and a copy of its gradient.
        offloaded=owned * fraction * (2 * FP32 + _fp32_moment_bytes(config)) + pinned,
    )


def _pinned_bytes(size: int) -> int:
    """torch rounds a pinned allocation up to a power of two."""
    return 1 << (size - 1).bit_length()


def owned_parameters(config: Config, parallel: Parallel, groups: Sequence[ParameterGroup]) -> float:
    """Count the parameters that this rank's optimizer updates."""
    return sum(group.count / _optimizer_shards(config, parallel, group) for group in groups if group.is_trainable)


def offload_fraction(config: Config) -> float:
    return config.optimizer.optimizer_offload_fraction if config.optimizer.optimizer_cpu_offload else 0


def _optimizer_shards(config: Config, parallel: Parallel, group: ParameterGroup) -> float:
    if not config.optimizer.use_distributed_optimizer:
        return 1
    replicas = parallel.expert_dp if group.is_expert else parallel.dp * parallel.cp
    return max(replicas / config.ddp.num_distributed_optimizer_instances, 1)


def _uses_configured_dtypes(config: Config) -> bool:
    """Whether the optimizer's state has the dtypes in the config. With offload, Core keeps all of it in FP32."""
    return config.optimizer.use_precision_aware_optimizer and not config.optimizer.optimizer_cpu_offload


def _fp32_moment_bytes(config: Config) -> int:
    moments = 2 if config.optimizer.optimizer == "adam" else 1
    return FP32 * moments


def _optimizer_bytes_per_parameter(config: Config) -> int:
    optimizer = config.optimizer
    weight_size = config.model.params_dtype.itemsize
    master_weight = FP32
    moments = _fp32_moment_bytes(config)
    if _uses_configured_dtypes(config):
        master_weight = optimizer.main_params_dtype.itemsize
        if master_weight == FP32 and optimizer.bf16 and optimizer.store_param_remainders:
            # The BF16 weight serves as the upper half of its master weight.
            master_weight -= weight_size
        moments = optimizer.exp_avg_dtype.itemsize + optimizer.exp_avg_sq_dtype.itemsize
    needs_master_weight = weight_size < FP32
    return moments + master_weight if needs_master_weight else moments
