"""Requirements that several speedups share. Each returns the reason why it is not met, or None.

A speedup is unavailable under any setting that it would ignore.
"""

import os
from typing import Any

from core_hooks import Config, Machine, Seam, is_packed, require_seams

GPT = "megatron.bridge.models.gpt_provider:GPTModelProvider"
"""This class has the model's own fields, such as those of the output layer, beside those of `TransformerConfig`."""

_OWNERS = {
    "model": "megatron.core.transformer:TransformerConfig",
    "optimizer": "megatron.bridge.training.config:OptimizerConfig",
    "logger": "megatron.bridge.training.config:LoggerConfig",
    "mixed_precision": "megatron.bridge.training.mixed_precision:MixedPrecisionConfig",
    "peft": "megatron.bridge.peft.lora:LoRA",
}


def precision(config: Config) -> Any:
    """Return the section that holds the precision's fields. Without `mixed_precision`, the model has them."""
    return config.mixed_precision or config.model


def needs_gpu(machine: Machine) -> str | None:
    return None if machine.hardware.is_gpu or os.environ.get("TRITON_INTERPRET") == "1" else "it needs an NVIDIA GPU"


def needs_triton(machine: Machine) -> str | None:
    has_triton = machine.has("triton", ">=3.4") or machine.has("pytorch-triton", ">=3.4")
    if has_triton and machine.has("torch", ">=2.8"):
        return None
    return "it needs Triton 3.4 and torch 2.8; run `megaplug setup`"


def needs_capability(machine: Machine, oldest: tuple[int, int], generation: str) -> str | None:
    """Require a GPU to have at least that compute capability. Triton's interpreter has none, and passes."""
    if (machine.hardware.capability or oldest) < oldest:
        return f"it needs {generation} or a later GPU, and this is {machine.hardware.name}"
    return None


def needs_one(config: Config, field: str) -> str | None:
    """Require the parallel size `model.<field>` to be 1."""
    size = getattr(config.model, field) or 1
    return f"it does not support model.{field}={size}" if size > 1 else None


def needs_plain_context_parallelism(config: Config) -> str | None:
    """Require one CP group for the whole run, with the zigzag layout in every layer."""
    model = config.model
    eval_size = config.dist.eval_context_parallel_size
    if eval_size not in (None, model.context_parallel_size):
        return f"it does not support dist.eval_context_parallel_size={eval_size}"
    for field in ("linear_cp_layout", "attention_cp_layout"):
        if model.context_parallel_size > 1 and getattr(model, field) != "zigzag":
            return f"it does not support model.{field}={getattr(model, field)}"
    return refuses(config.model, "dynamic_context_parallel")


def needs_packing(config: Config) -> str | None:
    return None if is_packed(config) else "it needs packed rows"


def needs_eager(config: Config) -> str | None:
    graphs = config.model.cuda_graph_impl != "none"
    return "Megatron's own CUDA graphs (model.cuda_graph_impl) are on; set that to none" if graphs else None


def needs_plain_gradients(config: Config) -> str | None:
    """Require Megatron's own DDP, in which each parameter has a whole `main_grad` to add to."""
    sharded = config.ddp.use_megatron_fsdp or config.dist.use_torch_fsdp2 or config.model.gtp_weight_remat_size > 1
    return "it does not support FSDP or other sharded weights" if sharded else None


def refuses(section: Any, fields: str, name: str = "model", owner: str | None = None) -> str | None:
    """Require each of the space-separated `fields` to be off in `section`, which the config calls `name`.

    A field that Bridge has renamed would seem to be off, so each must also exist on the section's class, or on `owner`.
    """
    seams = [Seam(f"{owner or _OWNERS[name]}.{field}", "seeing that it is off") for field in fields.split()]
    require_seams("megaplug-fast", seams)
    used = [f"{name}.{field}" for field in fields.split() if getattr(section, field, None)]
    return f"it does not support {', '.join(used)}" if used else None
