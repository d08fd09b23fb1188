"""The speedup `fused_scan`, which makes `fused_mamba` use this plugin's own convolution, scan and gated norm."""

from dataclasses import replace

from core_hooks import Config, Footprint, Machine, Speedup, lazy
from megaplug_fast.speedups import layer, rules


def _unavailable(machine: Machine, config: Config) -> str | None:
    model = config.model
    if reason := layer.needs_branch_kernels(machine, config, "M") or rules.needs_one(config, "context_parallel_size"):
        return reason
    inner_width = (model.mamba_num_heads or 0) * model.mamba_head_dim or 2 * model.hidden_size
    tile_sizes = (model.mamba_head_dim, model.mamba_state_dim, inner_width // model.mamba_num_groups)
    are_valid_tiles = all(size >= 16 and size.bit_count() == 1 for size in tile_sizes)
    if not are_valid_tiles or model.mamba_head_dim > 64 or model.mamba_state_dim > 128:
        return "it needs heads of 16 to 64, states of 16 to 128, and groups whose widths are all powers of two"
    return rules.refuses(model, "mamba_training_ssm_states_dtype")


def _memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    """The layer saves the scan's output, but no gated copy of it."""
    if footprint.part != "mamba":
        return footprint
    return replace(footprint, kept={**footprint.kept, "scan": footprint.kept["scan"] / 2})


SPEEDUP = Speedup(
    name="fused_scan",
    summary="Mamba's convolution, scan and gated norm in three kernels",
    unavailable=_unavailable,
    memory=_memory,
    work=lambda machine, config, work: work.without("mixing_modules") if work.part == "mamba" else work,
    install=lazy("megaplug_fast.branches.mamba:install_scan"),
    kernels=lazy("megaplug_fast.install.speedup:scan_kernels"),
    bypasses=("attention.mamba",),
    needs=("fused_mamba",),
)
