"""Build the config that a plan describes, up to the point where Bridge resolves it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Machine
from core_hooks.api.records import Backend, DatasetSource, ModelProvider, Platform, Record
from core_hooks.config import hub
from core_hooks.config.assign import Assigned
from core_hooks.config.components import Choice, choose_backends
from core_hooks.config.defaults import default_config
from core_hooks.config.tree import flatten, no_such_field, plain, read, refuse_strays, stray_attributes
from core_hooks.plan import Plan
from core_hooks.registry.discovery import BRIDGE

# When the user sets one of a pair, the other follows, unless the user sets that too.
_FOLLOWERS = [
    ("model.seq_length", "dataset.seq_length"),
    ("dataset.seq_length", "model.seq_length"),
    ("checkpoint.save", "checkpoint.load"),
]


@dataclass(frozen=True)
class Draft:
    config: Any
    assigned: Assigned
    platform: Choice[Platform]
    model: Choice[ModelProvider] | None
    dataset: Choice[DatasetSource] | None
    backends: dict[str, Choice[Backend]]
    platform_changes: dict[str, list[Any]]
    """Fields that the platform changed, each with its value before and after."""

    @property
    def components(self) -> dict[str, dict[str, Any]]:
        chosen: dict[str, Any] = {"platform": self.platform, "model": self.model, "dataset": self.dataset}
        return {slot: choice.describe() for slot, choice in (chosen | self.backends).items() if choice}


def build_draft(plan: Plan, machine: Machine, platform: Choice[Platform], *, download: bool) -> Draft:
    """Run the recipe, then apply in turn the user's overrides, the platform and the components."""
    model = _select(plan, ModelProvider, "model", plan.recipe.record.model)
    dataset = _select(plan, DatasetSource, "dataset", plan.recipe.record.dataset)
    weights = _weights(plan, download)
    config = _run_recipe(plan, model, weights if hub.is_model_folder(weights) else None)
    _prefill(plan, config, dataset, weights)
    strays = frozenset(stray_attributes(config))

    assigned = Assigned(config, plan.field_overrides)
    for leader, follower in _FOLLOWERS:
        section, _, name = follower.partition(".")
        if leader in assigned and follower not in assigned and hasattr(getattr(config, section), name):
            setattr(getattr(config, section), name, read(config, leader))
    if (name := plan.selected("hf_model")) and "checkpoint.pretrained_checkpoint" in assigned:
        raise MegaplugError(f"hf_model={name} and checkpoint.pretrained_checkpoint both name the weights. Keep one.")

    before = flatten(plain(config))
    platform.record.adapt(config)
    after = flatten(plain(config))
    changes = {key: [before[key], value] for key, value in after.items() if before.get(key, value) != value}
    assigned.require_held(f"platform={platform.record.name}", "Drop the override, or run on another platform.")

    backends = choose_backends(plan, config, machine, model and model.record, platform.record)
    configurers: dict[str, Any] = {**backends, "dataset": dataset}
    for slot, choice in configurers.items():
        if choice:
            choice.record.configure(config)
            refuse_strays(config, f"{slot}={choice.record.name}", strays)
            assigned.require_held(f"{slot}={choice.record.name}", f"Choose with {slot}=NAME, or drop the override.")
    return Draft(config, assigned, platform, model, dataset, backends, changes)


def _select[R: Record](plan: Plan, record_type: type[R], key: str, default: str | None) -> Choice[R] | None:
    named = plan.selected(key)
    if (name := named or default) is None:
        return None
    return Choice(plan.catalog.find(record_type, name, key), "named by the user" if named else "named by the recipe")


def _weights(plan: Plan, download: bool) -> str | None:
    """The Hugging Face model to start from: `hf_model`, or Bridge's own field when it names such a folder."""
    if name := plan.selected("hf_model"):
        return hub.fetch(name) if download else name
    given = (each.parsed() for each in plan.overrides if each.key == "checkpoint.pretrained_checkpoint")
    return next((path for path in given if isinstance(path, str) and hub.is_model_folder(path)), None)


def _run_recipe(plan: Plan, model: Choice[ModelProvider] | None, folder: str | None) -> Any:
    recipe = plan.recipe.record
    config = default_config(recipe.task)
    model_config = config.model = model.record.build(folder) if model else None
    if recipe.dataset:
        config.dataset = plan.catalog.find(DatasetSource, recipe.dataset, "dataset").record.config()
    try:
        config = recipe.build(config) or config
    except AttributeError as error:
        # Bridge's model configs refuse an unknown field themselves, but suggest nothing.
        if name := re.search(r"declares a field named '(\w+)'", str(error)):
            key = f"model.{name[1]}"
            raise MegaplugError(f"Recipe {recipe.name} sets {key}, but {no_such_field(config, key)}") from None
        raise
    if not upstream.is_config(config) or config.model is None or config.dataset is None:
        raise MegaplugError(
            f"Recipe {recipe.name} gives no config with a model and a dataset. Name them in its record "
            "(model=..., dataset=...), or have its builder return a whole ConfigContainer."
        )
    if model and config.model is not model_config:
        raise MegaplugError(f"model={model.record.name} would not hold: recipe {recipe.name} builds its own model.")
    if plan.recipe.plugin.name != BRIDGE:
        refuse_strays(config, f"Recipe {recipe.name}")
    return config


def _prefill(plan: Plan, config: Any, dataset: Choice[DatasetSource] | None, weights: str | None) -> None:
    """What the command line decides beyond single fields. The user's overrides come after, and so win."""
    out = Path(plan.out or "RUN")
    config.checkpoint.save = config.checkpoint.load = str(out / "checkpoints")
    if config.logger.tensorboard_dir:
        config.logger.tensorboard_dir = str(out / "tensorboard")
    if isinstance(config.mixed_precision, str):
        config.mixed_precision = upstream.named_precision(config.mixed_precision)
    if weights:
        config.checkpoint.pretrained_checkpoint = weights
        if hub.has_tokenizer(weights) or not hub.is_model_folder(weights):
            config.tokenizer.tokenizer_type, config.tokenizer.tokenizer_model = "HuggingFaceTokenizer", weights
        config.tokenizer.use_tokenizer_vocab_size = False  # the weights fix the vocabulary
    if dataset is None:
        return
    if dataset.record.name != plan.recipe.record.dataset:
        config.dataset = dataset.record.config()
    if hasattr(config.dataset, "seq_length"):
        config.dataset.seq_length = config.model.seq_length
    alternatives = dataset.record.alternatives
    if any(override.key.removeprefix("dataset.") in alternatives for override in plan.overrides):
        for name in alternatives:
            setattr(config.dataset, name, None)
