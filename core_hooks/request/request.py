"""What a command asks for, settled as far as it can be without importing Megatron."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware
from core_hooks.api.records import AttentionBackend, DatasetSource, ModelProvider, Recipe, Record
from core_hooks.registry.catalog import Catalog, Entry, UnknownNameError
from core_hooks.registry.discovery import discover
from core_hooks.request.overrides import Override, read_overrides
from core_hooks.request.scalars import unescaped

SELECTORS = (
    "model",
    "dataset",
    "dispatcher",
    "platform",
    "hf_model",
    "hf_revision",
    "speedups",
    "base_weights",
    "offload",
    "token_rows",
    "objective",
    "callbacks",
    "rewards",
    "generator",
)
"""These keys choose a component rather than set one of Bridge's fields. So does `attention.KIND`."""


def is_attention(key: str) -> bool:
    return key.startswith("attention.") and key.count(".") == 1


def is_setting(key: str) -> bool:
    """Return whether `key` is a field of the objective or of a callback."""
    return key.startswith(("objective.", "callbacks."))


def is_job_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))


def _selected_name(override: Override) -> str:
    name = override.text or override.value
    if not isinstance(name, str) or not name.strip("'\""):
        raise MegaplugError(f"{override} is wrong: {override.key} takes a name.")
    return unescaped(name.strip("'\""))


def selectors(catalog: Catalog) -> tuple[str, ...]:
    kinds = dict.fromkeys(entry.record.kind for entry in catalog.entries(AttentionBackend))
    return *(f"attention.{kind}" for kind in kinds), *SELECTORS


@dataclass(frozen=True)
class Request:
    """A recipe's name with the user's overrides and options.

    It is sent to worker processes as JSON. Each worker loads the plugins again, and so gets the same records.
    """

    recipe_name: str
    overrides: Sequence[Override]
    notices: Sequence[str] = ()
    disable: Sequence[str] = ()
    plugin_files: Sequence[str] = ()
    out: str | None = None
    nproc: int | None = None
    ignore_memory: bool = False
    allow_changes: bool = False
    allow_mismatch: bool = False
    share_gpus: bool = False
    takes_conditional_speedups: bool = False
    """The estimates have shown that `auto` should take the speedups that have a `condition`."""

    @classmethod
    def create(
        cls,
        recipe: str,
        overrides: Sequence[str],
        *,
        config: str | Path | None = None,
        disable: Sequence[str] = (),
        plugins: Sequence[str | Path] = (),
        out: str | Path | None = None,
        nproc: int | None = None,
        ignore_memory: bool = False,
    ) -> Self:
        """Make a request whose recipe exists. `recipe` may be a YAML file that names one, or empty if `config` does."""
        if nproc is not None and nproc < 1:
            raise MegaplugError(f"--nproc must be at least 1, not {nproc}.")
        files: list[str | Path] = [recipe] if is_job_file(recipe) else []
        if config:
            files.append(config)
        parsed, notices = read_overrides(overrides, files)
        recipe_override = next((override for override in parsed if override.key == "recipe"), None)
        if not recipe or is_job_file(recipe):
            if not recipe_override:
                where = f"{files[0]} names no recipe. Add a line `recipe: NAME`." if files else "Name a recipe first."
                raise MegaplugError(f"{where} `megaplug list recipes` shows them.")
            recipe = _selected_name(recipe_override)
        elif recipe_override and _selected_name(recipe_override) != recipe:
            notices.append(f"The recipe {recipe} replaces {recipe_override}.")
        request = cls(
            recipe_name=recipe,
            overrides=[override for override in parsed if override is not recipe_override],
            notices=notices,
            disable=list(disable),
            plugin_files=[str(file) for file in plugins],
            out=None if out is None else str(Path(out).expanduser().absolute()),
            nproc=nproc,
            ignore_memory=ignore_memory,
        )
        request._require_parts()
        return request

    def _require_parts(self) -> None:
        """Check before Megatron's import that some plugin declares the recipe's hardware, model and dataset."""
        recipe = self.recipe.record
        self.catalog.hardware(recipe.hardware)
        parts: list[tuple[type[Record], str, str | None]] = [
            (ModelProvider, "model", None if self.selected("model") else recipe.model),
            (DatasetSource, "dataset", recipe.dataset),
        ]
        for record_type, what, name in parts:
            if not name:
                continue
            try:
                self.catalog.find(record_type, name, what)
            except UnknownNameError as error:
                raise MegaplugError(
                    f"Recipe {recipe.name} needs the {what} {name}. Install the plugin that declares it.\n{error}"
                ) from None

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(discover(self.disable, self.plugin_files))

    @cached_property
    def recipe(self) -> Entry[Recipe]:
        return self.catalog.find_recipe(self.recipe_name)[0]

    @property
    def hardware(self) -> Hardware:
        """The hardware that the recipe was written for."""
        return self.catalog.hardware(self.recipe.record.hardware)

    def identity(self) -> dict[str, str]:
        recipe = self.recipe.record
        return {"recipe": recipe.name, "plugin": self.recipe.plugin.name, "tier": recipe.tier, "task": recipe.task}

    def all_notices(self) -> list[str]:
        broken = [
            f"Plugin {plugin.label} did not load: {plugin.error}" for plugin in self.catalog.plugins if plugin.error
        ]
        return [*broken, *self.catalog.find_recipe(self.recipe_name)[1], *self.notices]

    @property
    def given(self) -> set[str]:
        """The keys of the overrides."""
        return {each.key for each in self.overrides}

    @property
    def field_overrides(self) -> list[Override]:
        others = (each for each in self.overrides if each.key not in SELECTORS)
        return [each for each in others if not (is_attention(each.key) or is_setting(each.key))]

    def selected(self, selector: str) -> str | None:
        """Return the name that the user gave for a selector, or None."""
        return next((_selected_name(override) for override in self.overrides if override.key == selector), None)

    def with_overrides(self, words: Sequence[str]) -> Self:
        """Return a copy with more overrides, for sizing a job. It ignores memory limits and shares the catalog."""
        added = {each.key: each for each in read_overrides(words)[0]}
        kept = [each for each in self.overrides if each.key not in added]
        return self.changed(overrides=[*kept, *added.values()], ignore_memory=True)

    def changed(self, **fields: Any) -> Self:
        """Return a copy that shares the catalog, since the chosen components are compared by identity."""
        other = replace(self, **fields)
        vars(other)["catalog"] = self.catalog
        return other

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(**values | {"overrides": [Override(**override) for override in values["overrides"]]})
