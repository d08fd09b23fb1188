"""What this plugin declares to megaplug."""

from collections.abc import Iterator

from core_hooks import Command, DatasetSource, Recipe, hookimpl, lazy
from megaplug_parquet_blend.recipes import recipes

TRAIN_FIELDS = ("packed_train_data_blend", "packed_train_data_path", "raw_train_data_blend", "raw_train_data_path")


@hookimpl
def megaplug_recipes() -> Iterator[Recipe]:
    yield from recipes()


@hookimpl
def megaplug_commands() -> Iterator[Command]:
    yield Command(
        name="data",
        summary="Pack conversations, inspect packed data, preview a blend.",
        configure=lazy("megaplug_parquet_blend.cli:configure"),
        run=lazy("megaplug_parquet_blend.cli:run"),
    )


@hookimpl
def megaplug_dataset_sources() -> Iterator[DatasetSource]:
    yield DatasetSource(
        name="parquet_blend",
        summary="A weighted blend of packed Parquet or raw conversations.",
        config=lazy("megaplug_parquet_blend.training.provider:ParquetBlendConfig"),
        configure=lazy("megaplug_parquet_blend.training.configure:configure"),
        prepare=lazy("megaplug_parquet_blend.training.prepare:prepare"),
        sample=lazy("megaplug_parquet_blend.training.sample:use_sample"),
        alternatives=TRAIN_FIELDS,
    )
