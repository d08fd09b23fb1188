"""Bridge's FP8 precisions also hold the parameters in FP8. They stay in BF16 where the model's speedups need that."""

from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.records import Backend, ModelProvider
from core_hooks.config.build import Built
from core_hooks.config.speedups import choose_speedups
from core_hooks.request.request import Request
from core_hooks.runs.checkpoints import Checkpoints, checkpoint_in
from core_hooks.upstream.tree import read

_KEY, _TWIN = "mixed_precision.fp8_param_gather", "mixed_precision.fp8_param"


def choose_fp8_parameters(
    request: Request, built: Built, machine: Machine, provider: ModelProvider | None
) -> list[str]:
    """Return a notice if they stay in BF16. The optimizer's saved state depends on it, so a resume keeps its choice."""
    config, assigned = built.config, built.assigned
    if not read(config, _KEY) or _KEY in assigned or _TWIN in assigned:
        return []

    def count_speedups(in_fp8: bool) -> int:
        """One that only changes the optimizer is not worth the memory."""
        config.mixed_precision.fp8_param_gather = in_fp8
        chosen, _ = choose_speedups(request, config, machine, provider, {}, Problems(), strict=False)
        return sum(choice.record.install is not Backend.install for choice in chosen.values())

    saved = _as_saved(built)
    in_fp8 = count_speedups(True) >= count_speedups(False) if saved is None else bool(saved)
    config.mixed_precision.fp8_param_gather = in_fp8
    if in_fp8:
        return []
    assigned.accept("mixed_precision")
    for key in (_KEY, _TWIN):
        built.convergence_changes.pop(key, None)
    cause = "which the speedups need" if saved is None else "as in the checkpoint"
    return [f"Products are in FP8, and the parameters stay in BF16, {cause}: {_KEY}=false."]


def _as_saved(built: Built) -> bool | None:
    checkpoint = built.config.checkpoint
    if checkpoint.finetune or not (folder := checkpoint_in(checkpoint.load, checkpoint.ckpt_step)):
        return None
    return (Checkpoints.config_in(folder).get("ddp") or {}).get("fp8_param_gather")
