"""The records that this plugin declares."""

from collections.abc import Iterator

from core_hooks import AttentionBackend, Config, Machine, Platform, hookimpl, lazy
from megaplug_cpu import activate, adapt


@hookimpl
def megaplug_platforms() -> Iterator[Platform]:
    yield Platform(
        name="cpu",
        summary="Bridge and Core on gloo, in FP32, with no GPU",
        device="cpu",
        activate=activate,
        adapt=adapt,
        too_large=lazy("megaplug_cpu.memory:too_large"),
        candidates={"attention.softmax": ("reference",), "dispatcher": ("alltoall",)},
        notes=(
            "Transformer Engine's linear layers, norms, attention and Adam are plain torch, under the same names.",
            "A CPU run says nothing about GPU kernels, low precision, GPU memory or speed.",
        ),
    )


@hookimpl
def megaplug_attention_backends() -> Iterator[AttentionBackend]:
    yield AttentionBackend(
        kind="softmax",
        name="reference",
        summary="torch's attention, one sample at a time, on the cpu platform",
        unavailable=_needs_cpu,
        kernels=lazy("megaplug_cpu.engine.attention:kernels"),
    )


def _needs_cpu(machine: Machine, config: Config) -> str | None:
    if machine.hardware.is_gpu:
        return "it is part of the cpu platform; add platform=cpu, or choose attention.softmax=fused or flash"
    return None
