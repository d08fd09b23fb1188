"""Choose the platform, the attention backends and the dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core_hooks.api.config import is_packed
from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.machine import Machine
from core_hooks.api.objective import Objective
from core_hooks.api.problems import Problems
from core_hooks.api.records import (
    AttentionBackend,
    Backend,
    CallbackProvider,
    DatasetSource,
    Dispatcher,
    ModelProvider,
    Platform,
    Record,
)
from core_hooks.api.types import Config
from core_hooks.builtin.plugin import DEFAULT_OBJECTIVE
from core_hooks.registry.catalog import Catalog, Entry
from core_hooks.registry.discovery import BUILTIN
from core_hooks.request.request import Request, is_attention, selectors

type Wish = str | Sequence[str]
"""One name, which must work, or candidates for `auto`."""


@dataclass(frozen=True)
class Choice[R: Record]:
    entry: Entry[R]
    reason: str

    @property
    def record(self) -> R:
        return self.entry.record

    def describe(self) -> dict[str, Any]:
        plugin = self.entry.plugin
        return {
            "name": self.record.name,
            "plugin": plugin.name,
            "distribution": plugin.distribution,
            "version": plugin.version,
            "reason": self.reason,
        }


type Backends = Mapping[str, Choice[Backend]]
"""By slot: attention, the dispatcher, the speedups and the format of the base weights."""


@dataclass(frozen=True)
class Components:
    platform: Choice[Platform]
    model: Choice[ModelProvider] | None
    dataset: Choice[DatasetSource] | None
    objective: Choice[Objective]
    callbacks: Mapping[str, Choice[CallbackProvider]]
    backends: Backends = field(default_factory=dict)
    """One that cannot run is missing."""

    @property
    def provider(self) -> ModelProvider | None:
        return self.model.record if self.model else None

    @property
    def source(self) -> DatasetSource | None:
        return self.dataset.record if self.dataset else None

    def describe(self) -> dict[str, dict[str, Any]]:
        chosen: dict[str, Any] = {"platform": self.platform, "model": self.model, "dataset": self.dataset}
        chosen |= {**self.backends, "objective": self.objective}
        chosen |= {f"callback.{name}": choice for name, choice in self.callbacks.items()}
        return {slot: choice.describe() for slot, choice in chosen.items() if choice}


def choose_components(request: Request, machine: Machine) -> Components:
    """All but the backends, whose choice depends on the config."""
    recipe = request.recipe.record
    objective = _choose_named(request, Objective, "objective", str(recipe.components.get("objective", "")) or None)
    dataset = _choose_extension(request) or _choose_named(request, DatasetSource, "dataset", recipe.dataset)
    if objective and (needed := objective.record.dataset) and not request.selected("dataset"):
        entry = request.catalog.find(DatasetSource, needed, "dataset")
        dataset = Choice(entry, f"named by the objective {objective.record.name}")
    return Components(
        choose_platform(request, machine),
        _choose_named(request, ModelProvider, "model", recipe.model),
        dataset,
        objective or Choice(request.catalog.find(Objective, f"{BUILTIN}:{DEFAULT_OBJECTIVE}", "objective"), "default"),
        _choose_callbacks(request),
    )


def _choose_extension(request: Request) -> Choice[DatasetSource] | None:
    """The source that gives the recipe's rows from the kind of files that the user names."""
    recipe, keys = request.recipe.record, request.given
    extended = recipe.dataset or ("indexed" if recipe.task == "pretrain" else None)
    for entry in () if request.selected("dataset") else request.catalog.entries(DatasetSource):
        named = keys & {f"dataset.{name}" for name in entry.record.alternatives}
        if named and extended in entry.record.extends:
            return Choice(entry, f"for {min(named)}")
    return None


def _choose_callbacks(request: Request) -> dict[str, Choice[CallbackProvider]]:
    given = next((override for override in request.overrides if override.key == "callbacks"), None)
    wish = given.parsed() if given else request.recipe.record.components.get("callbacks", ())
    names = [] if wish in (None, "none") else [wish] if isinstance(wish, str) else wish
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise MegaplugError(f"callbacks={wish} is wrong: it takes none or names, as in 'callbacks=[a,b]'.")
    entries = [request.catalog.find(CallbackProvider, name, "callback") for name in names]
    choices = {each.record.name: Choice(each, f"named by the {'user' if given else 'recipe'}") for each in entries}
    if len(choices) < len(entries):
        raise MegaplugError(f"callbacks=[{','.join(names)}] has one name twice. Keep one.")
    return choices


def _choose_named[R: Record](request: Request, record_type: type[R], key: str, default: str | None) -> Choice[R] | None:
    """For a slot that has no `auto`."""
    named = request.selected(key)
    if (name := named or default) is None:
        return None
    return Choice(request.catalog.find(record_type, name, key), "named by the user" if named else "named by the recipe")


def device_platform(catalog: Catalog, device: str) -> Platform:
    """A device's default platform is the one that is named after it."""
    return catalog.find(Platform, device, "platform").record


def choose_platform(request: Request, machine: Machine) -> Choice[Platform]:
    # Each is named after its device. Never the CPU beside a GPU: a broken GPU stack is an error, not a slow run.
    default = ("cuda",) if machine.hardware.is_gpu else ("cuda", "cpu")
    return _choose(
        request,
        "platform",
        request.recipe.record.components.get("platform", default),
        default,
        lambda name: request.catalog.find(Platform, name, "platform"),
        lambda platform: platform.unavailable(machine),
    )


def choose_backends(
    request: Request,
    config: Config,
    machine: Machine,
    provider: ModelProvider | None,
    platform: Platform,
    problems: Problems,
    *,
    strict: bool,
) -> dict[str, Choice[Backend]]:
    """A backend for every slot that the model has. Unless `strict`, a named one that cannot run gives way."""
    recipe = request.recipe.record
    wishes = _provider_wishes(config, provider) if provider else _config_wishes(config)
    slots = {*filter(is_attention, selectors(request.catalog)), "dispatcher", *wishes}
    for slot in recipe.components:
        if slot not in (*slots, "platform", "speedups", "base_weights", "objective", "callbacks"):
            raise MegaplugError(
                f"Recipe {recipe.name} names a component {slot}, which is no slot.{suggest(slot, slots)}"
            )
    for slot in (each.key for each in request.overrides if is_attention(each.key) or each.key == "dispatcher"):
        if slot not in slots:
            raise MegaplugError(f"{slot} is no kind of attention.{suggest(slot, slots)} See `megaplug list attention`.")
        if slot not in wishes:
            raise MegaplugError(
                f"{slot}={request.selected(slot)} would have no effect: this model has no such layers. Drop it."
            )
    choices = {}
    for slot in wishes:
        wish = recipe.components.get(slot, wishes[slot])
        wish = wishes[slot] if wish == "auto" else wish
        lists = (each for each in (wish, wishes[slot]) if not isinstance(each, str))
        candidates = [*next(lists, _STOCK_CANDIDATES.get(slot, ())), *platform.candidates.get(slot, ())]
        with problems.collect():
            choices[slot] = _choose_backend(
                request, slot, wish, list(dict.fromkeys(candidates)), config, machine, strict
            )
    return choices


_STOCK_CANDIDATES = {"attention.softmax": ("te_auto", "flash"), "dispatcher": ("alltoall",)}


def _provider_wishes(config: Config, provider: ModelProvider) -> dict[str, Wish]:
    wishes: dict[str, Wish] = {f"attention.{kind}": names for kind, names in provider.attention.items()}
    if config.model.num_moe_experts:
        wishes["dispatcher"] = provider.dispatchers
    return wishes


def _config_wishes(config: Config) -> dict[str, Wish]:
    """For a recipe that brings its own model config, as Bridge's do: what that config asks for."""
    model = config.model
    attention = getattr(model, "attention_backend", None)
    attention = getattr(attention, "name", attention) or "auto"
    wishes: dict[str, Wish] = {}
    if attention != "local":
        wishes["attention.softmax"] = _STOCK_CANDIDATES["attention.softmax"] if attention == "auto" else attention
    if getattr(model, "num_moe_experts", None):
        kind = model.moe_token_dispatcher_type
        wishes["dispatcher"] = model.moe_flex_dispatcher_backend if kind == "flex" else kind
    return wishes


def _choose_backend(
    request: Request, slot: str, wish: Wish, candidates: Sequence[str], config: Config, machine: Machine, strict: bool
) -> Choice[Backend]:
    kind = slot.partition(".")[2]

    def find(name: str) -> Entry[Any]:
        if kind:
            return request.catalog.find(AttentionBackend, name, f"{kind} attention backend", kind)
        return request.catalog.find(Dispatcher, name, "dispatcher")

    def why_not(backend: Backend) -> str | None:
        if isinstance(backend, AttentionBackend):
            if is_packed(config) and not backend.packed:
                return "it does not keep packed samples apart; choose another, or train padded"
            if config.model.context_parallel_size > 1 and not backend.context_parallel:
                return "it does not support context parallelism; choose another, or set model.context_parallel_size=1"
        return backend.unavailable(machine, config)

    return _choose(request, slot, wish, candidates, find, why_not, strict)


def _choose[R: Record](
    request: Request,
    slot: str,
    wish: Wish,
    candidates: Sequence[str],
    find: Callable[[str], Entry[R]],
    why_not: Callable[[R], str | None],
    strict: bool = True,
) -> Choice[R]:
    named = request.selected(slot)
    if (name := named or wish) != "auto" and isinstance(name, str):
        entry, who = find(name), "named by the user" if named else "named by the recipe"
        if (reason := why_not(entry.record)) is None:
            return Choice(entry, who)
        if strict:
            hint = "" if named else f" Or let megaplug choose, with {slot}=auto."
            raise MegaplugError(f"{slot}={name}, {who}, cannot run: {reason}.{hint}")
    passed_over: dict[str, str] = {}
    for name in wish if slot == "platform" and not isinstance(wish, str) else candidates:
        try:
            entry = find(name)
        except MegaplugError as error:
            passed_over[name] = str(error)
            continue
        if (reason := why_not(entry.record)) is None:
            return Choice(entry, _auto_reason(passed_over))
        passed_over[name] = reason
    lines = [f"{name}: {reason}" for name, reason in passed_over.items()]
    raise MegaplugError("\n  ".join([f"No candidate for {slot} can run here:", *lines]))


def _auto_reason(passed_over: dict[str, str]) -> str:
    """Why the better candidates lost, without their remedies, which follow a semicolon."""
    by_cause: dict[str, list[str]] = {}
    for name, reason in passed_over.items():
        by_cause.setdefault(reason.splitlines()[0].partition(";")[0], []).append(name)
    return "; ".join(["auto", *(f"not {', '.join(names)}: {cause}" for cause, names in by_cause.items())])
