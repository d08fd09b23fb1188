"""The hooks."""

from collections.abc import Iterator

from core_hooks import AttentionBackend, ModelProvider, Recipe, hookimpl, lazy
from megaplug_nemotron.mamba import backends
from megaplug_nemotron.recipes import records
from megaplug_nemotron.shrink import shrink
from megaplug_nemotron.sizes import SIZES

_SPEEDUPS = ("fused_loss", "fused_products", "host_batch", "merged_rows", "short_attention", "fused_adam")


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    for name, size in SIZES.items():
        yield ModelProvider(
            name=name,
            summary=size.summary,
            build=lazy("megaplug_nemotron.model:model_config", name),
            attention={"softmax": ("fused", "flash"), "mamba": backends.BEST_FIRST},
            speedups=(*_SPEEDUPS, "fused_mamba", "fused_scan", "fused_attention", "fused_experts"),
            shrink=shrink,
            hf_config=lazy("megaplug_nemotron.model:hf_config", name),
        )


@hookimpl
def megaplug_attention_backends() -> Iterator[AttentionBackend]:
    yield from backends.backends()


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield from records.recipes()
