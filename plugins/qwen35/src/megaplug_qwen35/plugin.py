"""The hooks."""

from collections.abc import Iterator

from core_hooks import AttentionBackend, ModelProvider, Recipe, hookimpl, lazy
from megaplug_qwen35.gdn import backends
from megaplug_qwen35.sizes import SIZES


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    for name, size in SIZES.items():
        yield ModelProvider(
            name=name,
            summary=size.summary,
            build=lazy("megaplug_qwen35.model:model_config", name),
            attention={"softmax": ("fused", "flash"), "gdn": backends.BEST_FIRST},
        )


@hookimpl
def megaplug_attention_backends() -> Iterator[AttentionBackend]:
    yield from backends.backends()


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield Recipe(
        name="qwen35_tiny_sft_thd_config",
        summary="A toy Qwen3.5 on two built-in sources; needs no GPU, network or files",
        model="qwen35_tiny",
        dataset="parquet_blend",
        build=lazy("megaplug_qwen35.recipes.sft:tiny"),
    )
    yield Recipe(
        name="qwen35_text_2b_sft_thd_1gpu_h100_bf16_config",
        summary="Packed SFT of Qwen3.5-2B",
        model="qwen35_2b",
        dataset="parquet_blend",
        hardware="h100:1",
        build=lazy("megaplug_qwen35.recipes.sft:one_h100", "Qwen/Qwen3.5-2B"),
    )
