"""The speedup `fused_products`."""

from core_hooks import Config, Machine, Speedup, lazy
from megaplug_fast.speedups import rules


def _unavailable(machine: Machine, config: Config) -> str | None:
    model = config.model
    if machine.hardware.capability != (9, 0):
        return "its tiles are sized for Hopper alone" if machine.hardware.is_gpu else "it needs an NVIDIA GPU"
    if not rules.precision(config).bf16:
        return "it needs BF16; set mixed_precision=bf16_mixed"
    if model.hidden_size % 8 or (model.ffn_hidden_size or 0) % 8:
        return "it needs hidden sizes that divide by 8"
    # QuACK's interface for epilogues may still change, so later releases are refused. A machine that is only
    # described, and not the present one, reports version 9999 for every package.
    if not machine.has("quack-kernels", ">=0.6.5") or machine.has("quack-kernels", ">=0.7,<9999"):
        return "quack-kernels 0.6.5 is not installed; python -m pip install 'quack-kernels[cu13]==0.6.5'"
    return rules.needs_one(config, "tensor_model_parallel_size")


SPEEDUP = Speedup(
    name="fused_products",
    summary="The loss's exponentials and dense SwiGLU inside QuACK's GEMMs",
    unavailable=_unavailable,
    install=lazy("megaplug_fast.branches.gemms:install"),
    kernels=lazy("megaplug_fast.branches.gemms:kernels"),
    needs=("fused_loss",),
)
