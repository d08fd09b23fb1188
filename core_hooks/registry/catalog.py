"""Every record of every working plugin, and look-up by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.machine import GPUS, Hardware, name_and_count, require_known
from core_hooks.api.records import AttentionBackend, Gpu, Recipe, Record
from core_hooks.registry.discovery import BRIDGE, Plugin


@dataclass(frozen=True)
class Entry[R: Record]:
    """A record and the plugin that declared it."""

    record: R
    plugin: Plugin

    @property
    def exact_name(self) -> str:
        return f"{self.plugin.name}:{self.record.name}"


@dataclass(frozen=True)
class Catalog:
    plugins: Sequence[Plugin]

    def entries[R: Record](self, record_type: type[R], kind: str | None = None) -> list[Entry[R]]:
        """All records of a type; for attention backends, optionally of one kind."""
        found = [
            Entry(record, plugin)
            for plugin in self.plugins
            for record in plugin.records
            if isinstance(record, record_type)
            and (kind is None or (isinstance(record, AttentionBackend) and record.kind == kind))
        ]
        return sorted(found, key=lambda entry: (entry.plugin.name == BRIDGE, entry.plugin.name, entry.record.name))

    def find[R: Record](self, record_type: type[R], name: str, what: str, kind: str | None = None) -> Entry[R]:
        """The one record called `name` or `plugin:name`. `what` names the sort of thing in errors."""
        entries = self.entries(record_type, kind)
        matches = _matching(entries, name)
        if not matches:
            self._missing(what, name, entries)
        return _only(matches, what, name)

    def hardware(self, text: str) -> Hardware:
        """As `Hardware.parse`, with the plugins' GPUs too. A built-in name keeps its meaning."""
        name, count = name_and_count(text)
        if name == "cpu" or name in GPUS:
            return Hardware.parse(text)
        require_known(name, dict.fromkeys(entry.record.name for entry in self.entries(Gpu)))
        gpu = self.find(Gpu, name, "hardware").record
        return Hardware(name, count, (gpu.capability[0], gpu.capability[1]), gpu.memory_gib)

    def find_recipe(self, name: str) -> tuple[Entry[Recipe], list[str]]:
        """The recipe that `name` reaches, and what the user should know about the choice."""
        entries = self.entries(Recipe)
        matches = _matching(entries, name)
        if not matches:
            self._missing("recipe", name, entries)
        nearest = [entry for entry in matches if entry.plugin.name != BRIDGE] or matches
        benchmarks = [entry for entry in nearest if entry.record.tier == "benchmark"]
        libraries = [entry for entry in nearest if entry.record.tier == "library"]
        twins = len(benchmarks) == len(libraries) == 1
        chosen = benchmarks[0] if twins else _only(nearest, "recipe", name)
        notices = []
        if twins:
            library = libraries[0]
            others = [alias for alias in _names(library.record) if alias not in _names(chosen.record)]
            prefix = f"{BRIDGE}:" if library.plugin.name == BRIDGE else ""
            reach = prefix + others[0] if others else library.exact_name
            notices.append(f"{name} is the benchmark recipe. The library recipe of that name is {reach}.")
        if len(nearest) < len(matches):
            notices.append(f"{chosen.plugin.name}:{name} shadows Bridge's recipe of that name, {BRIDGE}:{name}.")
        return chosen, [*notices, *filter(None, [chosen.record.notice])]

    def generic_recipe(self, task: str) -> Entry[Recipe]:
        """The recipe for a model that the user gives without one."""
        found = [entry for entry in self.entries(Recipe) if entry.record.generic and entry.record.task == task]
        if not found:
            lacking = [f"Plugin {plugin.label} is disabled." for plugin in self.plugins if plugin.disabled]
            lacking += [
                f"Plugin {plugin.label} did not load: {plugin.error}" for plugin in self.plugins if plugin.error
            ]
            cause = f"No plugin declares a generic {task} recipe. Install one that does, or name a recipe."
            raise MegaplugError("\n".join([cause, *lacking]))
        if len(found) > 1:
            names = " and ".join(entry.exact_name for entry in found)
            raise MegaplugError(f"{names} are each a generic {task} recipe. Name one, or --disable a plugin.")
        return found[0]

    def _missing[R: Record](self, what: str, name: str, entries: list[Entry[R]]) -> NoReturn:
        owner, _, bare = name.rpartition(":")
        known = [
            f"{entry.plugin.name}:{known}" if owner else known for entry in entries for known in _names(entry.record)
        ]
        ours = [known for entry in entries if entry.plugin.name != BRIDGE for known in _names(entry.record)]
        # A few of a long name's words, as in qwen35_2b_sft, are far from it as a string.
        fuller = [each for each in ours if "_" in bare and set(bare.split("_")) < set(each.split("_"))]
        hint = f" Did you mean {fuller[0]}?" if len(fuller) == 1 else suggest(name, known) or suggest(bare, ours)
        if not hint:
            hint = f" Known: {', '.join(sorted(set(ours)))}." if 0 < len(ours) <= 12 else " See `megaplug list`."
        lines = [f"No {what} is named {name!r}.{hint}"]
        if owner and all(plugin.name != owner for plugin in self.plugins):
            lines.append(f"No plugin named {owner!r} is installed.")
        lines += [f"Plugin {plugin.label} is disabled." for plugin in self.plugins if plugin.disabled]
        lines += [f"Plugin {plugin.label} did not load: {plugin.error}" for plugin in self.plugins if plugin.error]
        raise MegaplugError("\n".join(lines))


def _names(record: Record) -> list[str]:
    return [record.name, *(record.aliases if isinstance(record, Recipe) else ())]


def _matching[R: Record](entries: list[Entry[R]], name: str) -> list[Entry[R]]:
    owner, _, bare = name.rpartition(":")
    return [entry for entry in entries if bare in _names(entry.record) and owner in ("", entry.plugin.name)]


def _only[R: Record](matches: list[Entry[R]], what: str, name: str) -> Entry[R]:
    if len(matches) > 1:
        owners = " and ".join(entry.plugin.label for entry in matches)
        exact = sorted({entry.exact_name for entry in matches})
        remedy = f"Name one: {' or '.join(exact)}." if len(exact) == len(matches) else "Disable or rename one."
        raise MegaplugError(f"The {what} {name!r} is declared by {owners}. {remedy}")
    return matches[0]
