"""Shell completion, through argcomplete. Like listing, it imports neither torch nor Megatron."""

import contextlib
from argparse import ArgumentParser
from collections.abc import Iterable
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.objective import Objective
from core_hooks.api.records import (
    AttentionBackend,
    CallbackProvider,
    Command,
    DatasetSource,
    Dispatcher,
    ModelProvider,
    Platform,
    Recipe,
    WeightFormat,
)
from core_hooks.contracts.classes import listed
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.listing import CATEGORIES
from core_hooks.request.request import selectors

_RECORDS: dict[str, Any] = {
    "model": ModelProvider,
    "dataset": DatasetSource,
    "dispatcher": Dispatcher,
    "platform": Platform,
    "objective": Objective,
    "base_weights": WeightFormat,
    "callbacks": CallbackProvider,
    "attention": AttentionBackend,
}


def complete(commands: dict[str, Command], catalog: Catalog, common: ArgumentParser) -> None:
    """Answer the shell, and exit."""
    import argcomplete

    root = ArgumentParser("megaplug", parents=[common])
    verbs = root.add_subparsers()
    for name, command in commands.items():
        parser = verbs.add_parser(name, help=command.summary, parents=[common])
        with contextlib.suppress(MegaplugError):
            command.configure(parser)

    def suggest(prefix: str, action: Any, **context: Any) -> Iterable[str]:
        if action.dest in ("recipe", "recipe_flag", "a", "b"):
            recipes = catalog.entries(Recipe)
            if ":" in prefix:
                return [entry.exact_name for entry in recipes]
            return [name for entry in recipes for name in (entry.record.name, *entry.record.aliases)]
        if action.dest == "overrides":
            return _overrides(prefix, catalog)
        if action.dest == "disable":
            return [plugin.name for plugin in catalog.plugins]
        return [*CATEGORIES, "plugins"] if action.dest == "category" else _files(prefix)

    class Finder(argcomplete.CompletionFinder):
        def collect_completions(self, active_parsers: list[Any], parsed_args: Any, cword_prefix: str) -> list[str]:
            found = super().collect_completions(active_parsers, parsed_args, cword_prefix)
            if not found and active_parsers[-1].get_default("overrides") is not None:  # argparse ends them at a flag
                return [word for word in _overrides(cword_prefix, catalog) if word.startswith(cword_prefix)]
            return found

    Finder()(root, always_complete_options=False, default_completer=suggest)  # type: ignore[arg-type]


def _overrides(word: str, catalog: Catalog) -> list[str]:
    key, equals, value = word.partition("=")
    if not equals:  # a section at a time: there are over a thousand fields
        keys = [f"{name}=" for name in (*selectors(catalog), *listed()) if name.startswith(key)]
        return sorted({name[: name.find(".", len(key)) + 1 or None] for name in keys})
    if key not in selectors(catalog) or key == "hf_model":
        return [f"{key}={path}" for path in _files(value)]
    section, _, kind = key.partition(".")
    if section not in _RECORDS:
        return []
    records = (entry.record for entry in catalog.entries(_RECORDS[section]))
    return [f"{key}={record.name}" for record in records if getattr(record, "kind", "") == kind]


def _files(prefix: str) -> list[str]:
    from argcomplete.completers import FilesCompleter

    return FilesCompleter()(prefix)
