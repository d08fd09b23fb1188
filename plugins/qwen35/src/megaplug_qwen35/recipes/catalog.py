"""The recipes' records. Each joins a hardware-neutral builder to a hardware profile."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from core_hooks import Recipe, lazy

_GB200_SOFTMAX = ("te_auto", "flash")


def _workload(name: str, *arguments: Any, **options: Any) -> Any:
    return lazy(f"megaplug_qwen35.recipes.workloads:{name}", *arguments, **options)


def _profile(name: str, **options: Any) -> Any:
    return lazy(f"megaplug_qwen35.recipes.profiles:{name}", **options)


def recipes() -> Iterator[Recipe]:
    packed = partial(Recipe, dataset="parquet_blend")
    yield packed(
        name="qwen35_tiny_sft_thd_config",
        summary="A toy Qwen3.5 on two built-in sources; needs no GPU, network or files",
        model="qwen35_tiny",
        build=_workload("tiny"),
    )
    for size, title in [("0p8b", "0.8B"), ("2b", "2B")]:
        yield packed(
            name=f"qwen35_text_{size}_sft_thd_1gpu_h100_bf16_config",
            summary=f"Packed SFT of Qwen3.5-{title}",
            model=f"qwen35_{size}",
            hardware="h100:1",
            components={"speedups": "auto"},
            build=_workload("sft", f"Qwen/Qwen3.5-{title}", seq_length=8192),
            profile=_profile("one_h100"),
        )
    for size, title, gpus, profile in [
        ("4b", "4B", 1, _profile("one_h100", tokens=8192)),
        ("9b", "9B", 1, _profile("one_h100")),
        ("35b_a3b", "35B-A3B", 1, _profile("experts_on_one_h100")),
        ("35b_a3b", "35B-A3B", 8, _profile("eight_h100")),
    ]:
        yield packed(
            name=f"qwen35_text_{size}_peft_thd_{gpus}gpu_h100_bf16_config",
            aliases=(f"qwen35_text_{size}_lora_thd_{gpus}gpu_h100_bf16_config",),
            summary=f"Packed LoRA of Qwen3.5-{title}",
            task="peft",
            model=f"qwen35_{size}",
            hardware=f"h100:{gpus}",
            components={"speedups": "auto"},
            build=_workload("lora", f"Qwen/Qwen3.5-{title}"),
            profile=profile,
        )
    yield packed(
        name="qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config",
        summary="One epoch of SFT of Qwen3.5-35B-A3B, 64 conversations a step",
        model="qwen35_35b_a3b",
        hardware="h20:16",
        components={"attention.softmax": ("flash", "fused"), "speedups": "auto"},
        build=_workload("sft_by_conversations", "Qwen/Qwen3.5-35B-A3B"),
        profile=_profile("sixteen_hoppers"),
    )
    pretraining = partial(Recipe, task="pretrain", dataset="indexed", hardware="gb200:8")
    yield pretraining(
        name="qwen35_text_9b_pretrain_8gpu_gb200_bf16_config",
        aliases=("qwen35_text_9b_pretrain_config",),
        summary="Pretraining of Qwen3.5-9B",
        model="qwen35_9b",
        components={"attention.softmax": _GB200_SOFTMAX},
        build=_workload("pretrain", "Qwen/Qwen3.5-9B-Base", global_batch_size=128),
        profile=_profile("dense_gb200"),
        differences={"mixed_precision.grad_reduce_in_fp32": "it converged over 48,000 steps with BF16 reduction"},
    )
    yield pretraining(
        name="qwen35_text_35b_a3b_pretrain_8gpu_gb200_bf16_config",
        aliases=("qwen35_text_35b_a3b_pretrain_config", "qwen35_35b_a3b_pretrain_config"),
        summary="Pretraining of Qwen3.5-35B-A3B",
        model="qwen35_35b_a3b",
        components={"attention.softmax": _GB200_SOFTMAX, "dispatcher": "hybridep"},
        build=_workload("pretrain", "Qwen/Qwen3.5-35B-A3B-Base", global_batch_size=512),
        profile=_profile("experts_gb200"),
    )
