"""Transformer Engine's softmax attention kernels."""

from collections.abc import Iterator
from functools import partial

from core_hooks.api.config import is_packed
from core_hooks.api.lazy import lazy
from core_hooks.api.machine import Machine
from core_hooks.api.records import AttentionBackend
from core_hooks.api.types import Config
from core_hooks.builtin.cuda import why_not_cuda

FLASH_DISTRIBUTIONS = ("flash-attn", "flash-attn-3", "flash-attn-4")


def backends() -> Iterator[AttentionBackend]:
    backend = partial(AttentionBackend, kind="softmax", kernels=lazy("core_hooks.upstream:attention_kernels"))
    yield backend(
        name="fused",
        summary="cuDNN's fused attention",
        unavailable=_why_not_cudnn,
        configure=partial(_select, "fused"),
    )
    yield backend(
        name="flash",
        summary="FlashAttention",
        unavailable=_why_not_flash,
        configure=partial(_select, "flash"),
    )
    yield backend(
        name="unfused",
        summary="Plain matrix products on the GPU; slow, but takes FP32",
        context_parallel=False,
        unavailable=lambda machine, config: why_not_cuda(machine),
        configure=partial(_select, "unfused"),
    )
    yield backend(
        name="te_auto",
        summary="Transformer Engine picks for each call, as in stock Bridge",
        unavailable=lambda machine, config: why_not_cuda(machine) or _cudnn_fault(machine, config),
        configure=partial(_select, "auto"),
    )


def _select(name: str, config: Config) -> None:
    from megatron.core.transformer.enums import AttnBackend

    config.model.attention_backend = AttnBackend[name]


def _why_not_cudnn(machine: Machine, config: Config) -> str | None:
    return why_not_cuda(machine) or _needs_half_precision(config) or _cudnn_fault(machine, config)


def _cudnn_fault(machine: Machine, config: Config) -> str | None:
    if machine.hardware.capability == (9, 0) and is_packed(config) and not machine.has("cudnn", ">=9.18"):
        return (
            f"on Hopper, cuDNN before 9.18 (this is {machine.version('cudnn')}) gives huge and then NaN gradients "
            "for packed rows; upgrade cuDNN or use attention.softmax=flash"
        )
    return None


def _why_not_flash(machine: Machine, config: Config) -> str | None:
    if reason := why_not_cuda(machine) or _needs_half_precision(config):
        return reason
    if not any(map(machine.has, FLASH_DISTRIBUTIONS)):
        return "flash-attn is not installed; install it or use attention.softmax=fused"
    return None


def _needs_half_precision(config: Config) -> str | None:
    precision = config.mixed_precision or config.model
    if precision.bf16 or precision.fp16:
        return None
    return "it needs BF16 or FP16; set mixed_precision=bf16_mixed or use attention.softmax=unfused"
