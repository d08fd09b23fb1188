"""Choose the speedups: none, the ones named, or all of the model's that can run."""

from collections.abc import Mapping, Sequence
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Machine
from core_hooks.api.records import Backend, ModelProvider, Speedup
from core_hooks.config.components import Choice
from core_hooks.config.problems import Problems
from core_hooks.plan import Plan

_WORDS = ("all", "auto", "none")


def choose_speedups(
    plan: Plan,
    config: Any,
    machine: Machine,
    provider: ModelProvider | None,
    backends: Mapping[str, Choice[Backend]],
    problems: Problems,
    *,
    strict: bool,
) -> tuple[dict[str, Choice[Backend]], list[str]]:
    """The choices by slot, and a notice for each cause that left some out. Unless `strict`, named ones give way."""
    wish, who = _wish(plan)
    if wish == "auto" and not (provider and provider.speedups):
        raise MegaplugError(
            "speedups=auto would have no effect: this model lists none. "
            "Choose from `megaplug list speedups`, and name them as 'speedups=[a,b]'."
        )
    choices: dict[str, Choice[Backend]] = {}
    left_out: dict[str, list[str]] = {}
    found: dict[str, Any] = {}
    for name in provider.speedups if provider and wish == "auto" else wish:
        try:
            entry: Any = plan.catalog.find(Speedup, name, "speedup")
            found[entry.record.name] = entry
        except MegaplugError as error:
            if wish == "auto":
                left_out.setdefault("no working plugin declares it", []).append(name)
            else:
                problems.append(f"{error} Or give speedups=auto or speedups=none." if name in _WORDS else str(error))
    reasons = _reasons({name: entry.record for name, entry in found.items()}, machine, config, backends)
    for name, entry in found.items():
        reason = reasons[name]
        if reason is None:
            choices[f"speedup.{name}"] = Choice(entry, "auto" if wish == "auto" else who)
        elif strict and wish != "auto":
            drop = "Or drop" if ";" in reason else "Drop"
            problems.append(f"The speedup {name}, {who}, cannot run: {reason}. {drop} it, or use speedups=auto.")
        else:
            left_out.setdefault(reason.partition(";")[0], []).append(name)
    return choices, [f"Running without {', '.join(names)}: {cause}." for cause, names in left_out.items()]


def _wish(plan: Plan) -> tuple[Sequence[str], str]:
    """The word "auto" or a list of names, and whose wish it is."""
    given = [override for override in plan.overrides if override.key == "speedups"]
    wish = given[0].parsed() if given else plan.recipe.record.components.get("speedups", ())
    if wish in (None, "none"):
        wish = ()
    elif isinstance(wish, str) and wish != "auto":
        wish = [wish]
    if not isinstance(wish, str | list | tuple) or not all(isinstance(name, str) for name in wish):
        raise MegaplugError(f"speedups={wish} is wrong: it takes auto, none or names, as in 'speedups=[a,b]'.")
    return wish, "named by the user" if given else "named by the recipe"


def _reasons(
    wanted: Mapping[str, Speedup], machine: Machine, config: Any, backends: Mapping[str, Choice[Backend]]
) -> dict[str, str | None]:
    """Why each cannot run. A named backend comes last, so that nobody gives one up for a speedup that cannot run."""
    reasons = {name: each.unavailable(machine, config) or _overruled(each, backends) for name, each in wanted.items()}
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
