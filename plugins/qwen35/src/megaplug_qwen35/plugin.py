"""The hooks that declare this plugin's models, backends and recipes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from core_hooks import AttentionBackend, ModelProvider, Recipe, hookimpl, lazy
from megaplug_qwen35.family import set_defaults
from megaplug_qwen35.gdn import backends
from megaplug_qwen35.recipes import catalog
from megaplug_qwen35.sizes import DENSE_TYPES, MOE_TYPES, SIZES

_SPEEDUPS = ("fused_loss", "fused_products", "host_batch", "merged_rows", "short_attention", "fused_adam")
_LAYER_SPEEDUPS = ("fused_gdn", "fused_attention")


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    for name, kind, types in [("qwen35", "dense", DENSE_TYPES), ("qwen35_moe", "MoE", MOE_TYPES)]:
        summary = f"The text model of any {kind} Qwen3.5 or Qwen3.6 that hf_model names"
        yield _provider(None, has_experts=types is MOE_TYPES, name=name, summary=summary, model_types=types)
    for name, size in SIZES.items():
        yield _provider(
            name,
            has_experts="num_experts" in size.fields,
            name=name,
            summary=size.summary,
            model_types=(*DENSE_TYPES, *MOE_TYPES),
            hf_config=lazy("megaplug_qwen35.model:text_config", name),
        )


def _provider(size: str | None, has_experts: bool, **fields: Any) -> ModelProvider:
    return ModelProvider(
        build=lazy("megaplug_qwen35.model:model_config", size),
        attention={"softmax": ("fused", "flash"), "gdn": backends.BEST_FIRST},
        speedups=(*_SPEEDUPS, *_LAYER_SPEEDUPS, "fused_experts" if has_experts else "fused_mlp", "cuda_graphs"),
        shrink=lazy("megaplug_qwen35.model:shrink"),
        defaults=partial(set_defaults, SIZES[size].tokenizer if size else None),
        **fields,
    )


@hookimpl
def megaplug_attention_backends() -> Iterator[AttentionBackend]:
    yield from backends.backends()


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield from catalog.recipes()
