"""The cost of softmax attention, whose kernels are slower than GEMMs.

Each efficiency is the share of an H100's published FLOP/s that cuDNN reaches in the benchmark long_attention.py.
"""

from core_hooks.estimate.speed.cards import GpuSpec

_FORWARD_EFFICIENCY = 0.62
_BACKWARD_EFFICIENCY = 0.52
_WIDE_BACKWARD_EFFICIENCY = 0.36
"""This holds for heads wider than 128, where the backward kernel must take smaller tiles."""

_BACKWARD_PASSES = 2.5
"""The backward pass has five GEMMs, and the forward pass two."""


def attention_seconds(forward_flops: float, head_dim: int, gpu: GpuSpec, *, is_recomputed: bool) -> float:
    """Time both passes, and a second forward pass under recompute."""
    forward = (2 if is_recomputed else 1) / _FORWARD_EFFICIENCY
    backward = _BACKWARD_PASSES / (_WIDE_BACKWARD_EFFICIENCY if head_dim > 128 else _BACKWARD_EFFICIENCY)
    return forward_flops * (forward + backward) / (gpu.tflops * 1e12)
