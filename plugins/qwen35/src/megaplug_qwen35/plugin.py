"""The hooks."""

from collections.abc import Iterator

from core_hooks import AttentionBackend, ModelProvider, Recipe, hookimpl, lazy
from megaplug_qwen35.gdn import backends
from megaplug_qwen35.recipes import catalog
from megaplug_qwen35.sizes import SIZES

_SPEEDUPS = ("fused_loss", "fused_products", "host_batch", "merged_rows", "short_attention", "fused_adam")
_LAYERS = ("fused_gdn", "fused_attention")


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    for name, size in SIZES.items():
        yield ModelProvider(
            name=name,
            summary=size.summary,
            build=lazy("megaplug_qwen35.model:model_config", name),
            attention={"softmax": ("fused", "flash"), "gdn": backends.BEST_FIRST},
            speedups=(*_SPEEDUPS, *_LAYERS, "fused_experts" if "num_experts" in size.fields else "fused_mlp"),
            shrink=lazy("megaplug_qwen35.model:shrink"),
            hf_config=lazy("megaplug_qwen35.model:text_config", name),
        )


@hookimpl
def megaplug_attention_backends() -> Iterator[AttentionBackend]:
    yield from backends.backends()


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield from catalog.recipes()
