"""The speedup `fused_mamba`."""

from core_hooks import Config, is_packed
from megaplug_fast.speedups import layer


def _unavailable(config: Config) -> str | None:
    scans = config.model.use_mamba_mem_eff_path or is_packed(config)  # Core has no other path for packed rows
    return None if scans else "it calls Core's fused scan; set model.use_mamba_mem_eff_path=true"


SPEEDUP = layer.Kind("M", "mamba", "megaplug_fast.layers.mamba:Mamba", _unavailable).speedup(
    "fused_mamba", "Mamba layers with the residual, norm and adapters fused"
)
