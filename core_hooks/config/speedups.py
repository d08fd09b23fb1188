"""Choose the speedups: none, the ones named, or all of the model's that can run."""

from collections.abc import Mapping, Sequence
from typing import Any

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.records import Backend, ModelProvider, Speedup
from core_hooks.api.types import Config
from core_hooks.builtin.speedups import BRIDGE_SPEEDUPS
from core_hooks.config.components import Choice
from core_hooks.request.request import Request

_WORDS = ("all", "auto", "none")


def choose_speedups(
    request: Request,
    config: Config,
    machine: Machine,
    provider: ModelProvider | None,
    backends: Mapping[str, Choice[Backend]],
    problems: Problems,
    *,
    strict: bool,
) -> tuple[dict[str, Choice[Backend]], list[str]]:
    """The choices by slot, and a notice for each cause that left some out. Unless `strict`, named ones give way."""
    wish, unwanted, who = _wish(request)
    offered = provider.speedups if provider else BRIDGE_SPEEDUPS
    if wish == "auto" and not offered and not (who == "recipe" and request.recipe.record.generic):
        raise MegaplugError(
            "speedups=auto would have no effect: this model lists none. "
            "Choose from `megaplug list speedups`, and name them as 'speedups=[a,b]'."
        )
    if strays := [name for name in unwanted if name not in offered]:
        hint = "" if strays[0] in BRIDGE_SPEEDUPS else suggest(strays[0], offered)
        raise MegaplugError(
            f"speedups=-{strays[0]} would have no effect: auto does not offer that here.{hint} "
            f"It offers {', '.join(offered)}."
        )
    choices: dict[str, Choice[Backend]] = {}
    left_out: dict[str, list[str]] = {}
    found: dict[str, Any] = {}
    for name in offered if wish == "auto" else wish:
        try:
            entry: Any = request.catalog.find(Speedup, name, "speedup")
            found[entry.record.name] = entry
        except MegaplugError as error:
            if wish == "auto":
                left_out.setdefault("no working plugin declares it", []).append(name)
            else:
                problems.append(f"{error} Or give speedups=auto or speedups=none." if name in _WORDS else str(error))
    records = {name: entry.record for name, entry in found.items()}
    reasons = _reasons(records, machine, config, backends, dict.fromkeys(unwanted, f"it is left out by the {who}"))
    for name, entry in found.items():
        reason = reasons[name]
        if reason is None:
            choices[f"speedup.{name}"] = Choice(entry, "auto" if wish == "auto" else f"named by the {who}")
        elif strict and wish != "auto":
            problems.append(
                f"The speedup {name}, named by the {who}, cannot run: {_drop(reason)}, or use speedups=auto."
            )
        else:
            left_out.setdefault(reason.partition(";")[0], []).append(name)
    return choices, [f"Running without {', '.join(names)}: {cause}." for cause, names in left_out.items()]


def recheck_speedups(
    backends: Mapping[str, Choice[Backend]], machine: Machine, config: Config
) -> tuple[dict[str, Choice[Backend]], list[str]]:
    """For a config that may have been edited since: the backends less the speedups that it rules out, and notices."""
    records = {each.record.name: each.record for each in backends.values() if isinstance(each.record, Speedup)}
    kept, notices = dict(backends), []
    for name, reason in _reasons(records, machine, config, {}, {}).items():
        if reason and kept.pop(f"speedup.{name}").reason != "auto":
            raise MegaplugError(f"The speedup {name} cannot run with the edited config: {_drop(reason)}.")
        notices += [f"Running without {name}: {reason.partition(';')[0]}."] if reason else []
    return kept, notices


def _drop(reason: str) -> str:
    """A reason may have a remedy of its own, after a semicolon."""
    return f"{reason}. {'Or drop' if ';' in reason else 'Drop'} it"


def _wish(request: Request) -> tuple[Sequence[str], list[str], str]:
    """The word "auto" or a list of names, those that auto must leave out, and whose wish it is."""
    given = [override for override in request.overrides if override.key == "speedups"]
    wish = given[0].parsed() if given else request.recipe.record.components.get("speedups", ())
    words, who = (
        [] if wish in (None, "none") else [wish] if isinstance(wish, str) else wish,
        "user" if given else "recipe",
    )
    forms = "it takes auto, none or names, as in 'speedups=[a,b]', or those to leave out of auto, as in speedups=-a"
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise MegaplugError(f"speedups={wish} is wrong: {forms}.")
    unwanted = [word[1:] for word in words if word.startswith("-")]
    if not (unwanted or "auto" in words):
        return words, [], who
    if any(word != "auto" and not word.startswith("-") for word in words):
        raise MegaplugError(f"speedups=[{','.join(words)}] mixes two forms: {forms}.")
    return "auto", unwanted, who


def _reasons(
    wanted: Mapping[str, Speedup],
    machine: Machine,
    config: Config,
    backends: Mapping[str, Choice[Backend]],
    known: Mapping[str, str],
) -> dict[str, str | None]:
    """Why each cannot run. A named backend comes last, so that nobody gives one up for a speedup that cannot run."""
    reasons = {
        name: known.get(name) or each.unavailable(machine, config) or _overruled(each, backends)
        for name, each in wanted.items()
    }
    for _ in wanted:  # as often as a chain of needs can be long
        for name, speedup in wanted.items():
            if missing := [other for other in speedup.needs if reasons.get(other, "not wanted")]:
                remedy = "" if missing[0] in wanted else "; add that to the list"
                reasons[name] = reasons[name] or f"it needs the speedup {missing[0]}{remedy}"
    return reasons


def _overruled(speedup: Speedup, backends: Mapping[str, Choice[Backend]]) -> str | None:
    for slot in speedup.bypasses:
        if (choice := backends.get(slot)) and not choice.reason.startswith("auto"):
            return f"it would bypass {slot}={choice.record.name}, {choice.reason}; set {slot}=auto"
    return None
