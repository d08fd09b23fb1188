"""The constants of the speed estimate that are fitted to measurements, by tests/plan/fit_speed.py."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    efficiency: float = 0.7
    """The share of a GPU's published rate that its matrix products reach."""

    # How often a pass forward and back moves a layer's activations through memory.
    activation_passes: float = 3.0
    unfused_passes: float = 4.0
    mixing_passes: float = 15.0

    # The host's milliseconds for a pass forward and back.
    layer_ms: float = 2.0
    routing_ms: float = 4.0
    module_ms: float = 1.0
    expert_ms: float = 0.2
    collective_ms: float = 0.3
