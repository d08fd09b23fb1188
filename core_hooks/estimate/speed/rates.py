"""The constants of the speed estimate that tests/plan/fit_speed.py fits to measurements."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    efficiency: float = 0.7
    """GEMMs reach this share of a GPU's published FLOP/s. It is not fitted: an H100 sustains it under its power cap."""
    collective_gpu_ms: float = 0.092
    """Each collective also costs the GPU this long, in the small kernels around it and the gaps between them."""

    # One forward and backward pass moves a layer's activations through GPU memory this many times.
    activation_passes: float = 3.01
    unfused_passes: float = 3.78
    mixing_passes: float = 20.9

    # These are the milliseconds of CPU overhead in one forward and backward pass.
    layer_ms: float = 0.647
    routing_ms: float = 7.46
    module_ms: float = 1.54
    expert_ms: float = 0.208
    collective_ms: float = 0.0994
    adapter_ms: float = 0.203

    step_ms: float = 17.4
    """The GPU waits this long in each step, while the CPU fetches the batch, starts the optimizer and logs."""
