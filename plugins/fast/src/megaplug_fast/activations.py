"""The MLP activations that the kernels know. This module imports no torch."""

import math
from typing import NamedTuple

from core_hooks import ModelConfig


class ActivationFunction(NamedTuple):
    """Squared ReLU, or a gated activation: gate * sigmoid(linear * gate + cubic * gate**3) * (value + offset).

    That form holds SwiGLU, GeGLU with GELU's tanh approximation, and gpt-oss's clamped SwiGLU.
    """

    gated: bool
    linear: float = 1.0
    cubic: float = 0.0
    clamp: float | None = None
    """Before all else, the gate is limited to at most this, and the value to this magnitude."""
    offset: float = 0.0


SWIGLU = ActivationFunction(gated=True)
SQUARED_RELU = ActivationFunction(gated=False)

# GELU's approximation is x * (1 + tanh(u)) / 2, which equals x * sigmoid(2 * u).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GEGLU = ActivationFunction(gated=True, linear=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)

_QUICK_GELU_SLOPE = 1.702


def activation_of(model: ModelConfig) -> ActivationFunction | None:
    """Return the model's activation, or None if the kernels do not know it."""
    name = getattr(model.activation_func, "__name__", "")
    clamp = model.activation_func_clamp_value
    offset = float(model.glu_linear_offset)
    if not model.gated_linear_unit:
        return SQUARED_RELU if name == "squared_relu" else None
    if name == "quick_gelu":
        return ActivationFunction(gated=True, linear=_QUICK_GELU_SLOPE, clamp=clamp, offset=offset)
    # With any other activation, Megatron's fused and unfused code disagree on whether the offset is used.
    if offset:
        return None
    known = {"silu": SWIGLU, "fast_gelu": GEGLU}.get(name)
    return known and known._replace(clamp=clamp)
