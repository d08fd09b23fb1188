"""The hooks that declare this plugin's models, backends and recipes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from core_hooks import AttentionBackend, ModelProvider, Recipe, hookimpl, lazy
from megaplug_nemotron.family import set_defaults
from megaplug_nemotron.mamba import backends
from megaplug_nemotron.recipes import records
from megaplug_nemotron.shrink import shrink
from megaplug_nemotron.sizes import SIZES

_SPEEDUPS = ("fused_loss", "fused_products", "host_batch", "merged_rows", "short_attention", "fused_adam")


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    yield _provider(None, name="nemotron_h", summary="Any Nemotron-H that hf_model names, such as Nano or Lightning")
    for name, size in SIZES.items():
        yield _provider(
            name, name=name, summary=size.summary, hf_config=lazy("megaplug_nemotron.model:hf_config", name)
        )


def _provider(size: str | None, **fields: Any) -> ModelProvider:
    return ModelProvider(
        build=lazy("megaplug_nemotron.model:model_config", size),
        attention={"softmax": ("fused", "flash"), "mamba": backends.BEST_FIRST},
        speedups=(*_SPEEDUPS, "fused_mamba", "fused_scan", "fused_attention", "fused_experts", "cuda_graphs"),
        shrink=shrink,
        model_types=("nemotron_h",),
        defaults=partial(set_defaults, SIZES[size].tokenizer if size else None),
        **fields,
    )


@hookimpl
def megaplug_attention_backends() -> Iterator[AttentionBackend]:
    yield from backends.backends()


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield from records.recipes()
