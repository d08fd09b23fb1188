"""The speedup `fused_mamba`."""

from core_hooks import Config, is_packed
from megaplug_fast.speedups import layer


def _unavailable(config: Config) -> str | None:
    # For packed rows, Megatron uses its fused scan whatever the setting says.
    if config.model.use_mamba_mem_eff_path or is_packed(config):
        return None
    return "it calls Core's fused scan; set model.use_mamba_mem_eff_path=true"


SPEEDUP = layer.LayerKind(
    symbol="M",
    part="mamba",
    target="megaplug_fast.branches.mamba:Mamba",
    unavailable=_unavailable,
).speedup("fused_mamba", "Mamba layers with the residual, norm and adapters fused")
