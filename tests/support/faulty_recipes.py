"""Recipes of a third party, each with one mistake or one declared difference."""

from core_hooks import Dispatcher, Recipe, hookimpl
from megaplug_qwen35.recipes.workloads import tiny


def setting(key, value, first=lambda config: None):
    def edit(config):
        first(config)
        *path, name = key.split(".")
        setattr(getattr(config, path[0]) if path else config, name, value)

    return edit


@hookimpl
def megaplug_recipes():
    batch = setting("train.global_batch_size", 8)
    for name, fields in {
        "stray_train": {"build": setting("train.train_iter", 5, tiny)},
        "stray_model": {"build": setting("model.hiden_size", 32, tiny)},
        "stray_section": {"build": setting("optimiser", None, tiny)},
        "stray_profile": {"profile": setting("ddp.overlap_grad_reduction", True)},
        "denied": {"profile": setting("optimizer.lr", 0.1), "differences": {"optimizer.lr": "it is faster"}},
        "no_adapter": {"task": "peft"},
        "undeclared": {"profile": batch},
        "declared": {"profile": batch, "differences": {"train.global_batch_size": "it fills the card"}},
    }.items():
        yield Recipe(name=name, model="qwen35_tiny_moe", dataset="parquet_blend", **{"build": tiny, **fields})


@hookimpl
def megaplug_dispatchers():
    yield Dispatcher(name="stray", configure=setting("train.pigeons", 2))
