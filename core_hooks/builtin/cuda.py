"""What running on GPUs takes."""

from core_hooks.api.machine import Machine
from core_hooks.api.types import Config


def why_not_cuda(machine: Machine) -> str | None:
    if not machine.hardware.is_gpu:
        return "this machine shows no NVIDIA GPU"
    if not machine.has("transformer-engine"):
        return "Transformer Engine is not installed; run `megaplug setup`"
    return None


def size_plan_cache(config: Config) -> None:
    """Transformer Engine's experts ask cuBLAS for a plan for each count of tokens. Once the counts outgrow its cache
    of plans, every step is slower."""
    if config.model.num_moe_experts:
        config.env_vars.setdefault("CUBLASLT_HEURISTICS_CACHE_CAPACITY", 1_000_000)
