"""Choose the speedups: none, the ones named, or all of the model's that can run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.records import Backend, ModelProvider, Speedup
from core_hooks.api.types import Config
from core_hooks.builtin.speedups import BRIDGE_SPEEDUPS
from core_hooks.config.components import Backends, Choice, as_names
from core_hooks.registry.catalog import Entry
from core_hooks.request.request import Request

_KEYWORDS = ("all", "auto", "none")
"""A user who gives one of these as a speedup's name probably means `speedups=auto` or `speedups=none`."""


@dataclass(frozen=True)
class _Selection:
    """The parsed value of `speedups`."""

    author: Literal["user", "recipe"]
    is_auto: bool

    names: Sequence[str] = ()
    """These speedups must run."""

    excluded: Sequence[str] = ()
    """`auto` must leave these speedups out."""


def choose_speedups(
    request: Request,
    config: Config,
    machine: Machine,
    provider: ModelProvider | None,
    backends: Backends,
    problems: Problems,
    *,
    strict: bool,
) -> tuple[dict[str, Choice[Backend]], list[str]]:
    """Return the chosen speedups by slot, and a notice for each cause that left some out.

    A named speedup that cannot run is a problem if `strict`, and is otherwise left out like one of `auto`'s.
    """
    selection = _read_selection(request)
    offered = provider.speedups if provider else BRIDGE_SPEEDUPS
    # A generic recipe asks for `auto` without knowing its model, which may list no speedups. A script has no recipe.
    may_be_empty = selection.author == "recipe" and request.recipe.record.generic
    if offered:
        offered = [*offered, *getattr(config.dataset, "auto_speedups", ())]
    _require_effect(selection, offered, may_be_empty=may_be_empty)

    entries: dict[str, Entry[Any]] = {}
    left_out: dict[str, list[str]] = {}
    named = set(selection.names)
    for name in dict.fromkeys([*(offered if selection.is_auto else ()), *selection.names]):
        try:
            entry = request.catalog.find(Speedup, name, "speedup")
            entries[entry.record.name] = entry
            if name in named:
                named.add(entry.record.name)
        except MegaplugError as error:
            if name not in named:
                left_out.setdefault("no working plugin declares it", []).append(name)
            elif name in _KEYWORDS:
                problems.append(f"{error} Or give speedups=auto or speedups=none.")
            else:
                problems.append(str(error))

    records = {
        name: entry.record
        for name, entry in entries.items()
        if name in named or _meets_condition(entry.record, request, config)
    }
    excluded = dict.fromkeys(selection.excluded, f"it is left out by the {selection.author}")
    named_by = f"named by the {selection.author}"
    choices: dict[str, Choice[Backend]] = {}
    for name, reason in _why_not_each(records, machine, config, backends, excluded).items():
        if reason is None:
            choices[f"speedup.{name}"] = Choice(entries[name], named_by if name in named else "auto")
        elif strict and name in named:
            problems.append(
                f"The speedup {name}, {named_by}, cannot run: {_with_advice_to_drop(reason)}, or use speedups=auto."
            )
        else:
            left_out.setdefault(_without_remedy(reason), []).append(name)
    notices = [f"Running without {', '.join(names)}: {cause}." for cause, names in left_out.items()]
    return choices, notices


def recheck_speedups(
    backends: Backends, machine: Machine, config: Config
) -> tuple[dict[str, Choice[Backend]], list[str]]:
    """Drop the speedups that an edited config rules out. Return the remaining backends, and the notices."""
    records = {each.record.name: each.record for each in backends.values() if isinstance(each.record, Speedup)}
    kept = dict(backends)
    notices = []
    for name, reason in _why_not_each(records, machine, config, backends={}, excluded={}).items():
        if not reason:
            continue
        dropped = kept.pop(f"speedup.{name}")
        if dropped.reason != "auto":
            raise MegaplugError(
                f"The speedup {name} cannot run with the edited config: {_with_advice_to_drop(reason)}."
            )
        notices.append(f"Running without {name}: {_without_remedy(reason)}.")
    return kept, notices


def _meets_condition(speedup: Speedup, request: Request, config: Config) -> bool:
    return not speedup.condition or (request.takes_conditional_speedups and speedup.condition(config))


def _without_remedy(reason: str) -> str:
    """A reason has the form "cause; remedy", in which the remedy is optional."""
    return reason.partition(";")[0]


def _with_advice_to_drop(reason: str) -> str:
    has_remedy = ";" in reason
    return f"{reason}. {'Or drop' if has_remedy else 'Drop'} it"


def _read_selection(request: Request) -> _Selection:
    given = next((override for override in request.overrides if override.key == "speedups"), None)
    value = given.parsed() if given else request.recipe.record.components.get("speedups", ())
    author: Literal["user", "recipe"] = "user" if given else "recipe"
    forms = (
        "it takes auto, none or names, as in 'speedups=[a,b]', those to leave out of auto, as in speedups=-a, "
        "or those to add to it, as in 'speedups=[auto,a]'"
    )
    names = as_names(value)
    if names is None:
        raise MegaplugError(f"speedups={value} is wrong: {forms}.")
    excluded = [name.removeprefix("-") for name in names if name.startswith("-")]
    if not excluded and "auto" not in names:
        return _Selection(author, is_auto=False, names=names)
    added = [name for name in names if name != "auto" and not name.startswith("-")]
    if added and "auto" not in names:
        raise MegaplugError(f"speedups=[{','.join(names)}] mixes two forms: {forms}.")
    return _Selection(author, is_auto=True, names=added, excluded=excluded)


def _require_effect(selection: _Selection, offered: Sequence[str], *, may_be_empty: bool) -> None:
    """Refuse an `auto` that has nothing to choose from, and the exclusion of a speedup that it would never choose."""
    if selection.is_auto and not offered and not may_be_empty:
        raise MegaplugError(
            "speedups=auto would have no effect: this model lists none. "
            "Choose from `megaplug list speedups`, and name them as 'speedups=[a,b]'."
        )
    for name in selection.excluded:
        if name not in offered:
            hint = "" if name in BRIDGE_SPEEDUPS else suggest(name, offered)
            raise MegaplugError(
                f"speedups=-{name} would have no effect: auto does not offer that here.{hint} "
                f"It offers {', '.join(offered)}."
            )


def _why_not_each(
    speedups: Mapping[str, Speedup], machine: Machine, config: Config, backends: Backends, excluded: Mapping[str, str]
) -> dict[str, str | None]:
    """Return why each speedup cannot run, or None if it can. `excluded` has the reasons that are already known."""
    # A conflict with a named backend is checked last, so that nobody gives that up for a speedup that cannot run.
    reasons = {
        name: excluded.get(name) or speedup.unavailable(machine, config) or _backend_conflict(speedup, backends)
        for name, speedup in speedups.items()
    }
    _note_missing_needs(speedups, reasons)
    _note_stage_conflicts(speedups, reasons)
    # A speedup that has lost its stage may be needed by another.
    _note_missing_needs(speedups, reasons)
    return reasons


def _note_missing_needs(speedups: Mapping[str, Speedup], reasons: dict[str, str | None]) -> None:
    # Each pass carries a failure one link along a chain of `needs`, and no chain is longer than the list.
    for _ in speedups:
        for name, speedup in speedups.items():
            missing = [needed for needed in speedup.needs if needed not in reasons or reasons[needed]]
            if missing and not reasons[name]:
                remedy = "" if missing[0] in speedups else "; add that to the list"
                reasons[name] = f"it needs the speedup {missing[0]}{remedy}"


def _note_stage_conflicts(speedups: Mapping[str, Speedup], reasons: dict[str, str | None]) -> None:
    """Of the speedups that can run, the first to replace a stage of the step gets it."""
    replaced_by: dict[str, str] = {}
    for name, speedup in speedups.items():
        if reasons[name]:
            continue
        stages = speedup.stages.replaced()
        taken = [stage for stage in stages if stage in replaced_by]
        if taken:
            reasons[name] = f"{replaced_by[taken[0]]} replaces the {taken[0]} stage too"
        else:
            replaced_by |= dict.fromkeys(stages, name)


def _backend_conflict(speedup: Speedup, backends: Backends) -> str | None:
    """A speedup may bypass a backend that `auto` chose, but not one that the user or the recipe named."""
    for slot in speedup.bypasses:
        choice = backends.get(slot)
        if choice and not choice.reason.startswith("auto"):
            return f"it would bypass {slot}={choice.record.name}, {choice.reason}; set {slot}=auto"
    return None
