"""What this plugin declares to megaplug."""

from collections.abc import Iterator

from core_hooks import Command, DatasetSource, Recipe, hookimpl, lazy
from megaplug_parquet_blend.kinds import blend_source
from megaplug_parquet_blend.recipes import recipes


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield from recipes()


@hookimpl
def megaplug_commands() -> Iterator[Command]:
    yield Command(
        name="data",
        summary="Pack conversations or text, inspect packed data, preview a blend.",
        configure=lazy("megaplug_parquet_blend.cli:configure"),
        run=lazy("megaplug_parquet_blend.cli:run"),
    )


@hookimpl
def megaplug_dataset_sources() -> Iterator[DatasetSource]:
    yield blend_source("parquet_blend", "A weighted blend of packed Parquet, raw conversations or raw text.")
