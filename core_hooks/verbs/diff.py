"""`megaplug diff`."""

from collections.abc import Sequence
from typing import Any, Unpack

from core_hooks.contracts import CONVERGENCE_SELECTORS, split_differences
from core_hooks.launch.launcher import ask_worker
from core_hooks.launch.worker import Worker
from core_hooks.request.request import Request
from core_hooks.upstream.tree import flatten
from core_hooks.verbs.options import Options
from core_hooks.verbs.show import describe_recipe


def diff(a: str, b: str, overrides: Sequence[str] = (), **options: Unpack[Options]) -> dict[str, Any]:
    """The fields in which two recipes differ, by class. The overrides apply to both."""
    first, second = (Request.create(recipe, overrides, **options) for recipe in (a, b))
    shown = ask_worker(first, _in_worker, other=second.to_json())
    differences: dict[str, Any] = {
        str(kind): items for kind, items in split_differences(*(_fields(each) for each in shown)).items()
    }
    names = [{slot: choice["name"] for slot, choice in each["components"].items()} for each in shown]
    for slot in names[0] | names[1]:
        if (pair := [each.get(slot) for each in names])[0] != pair[1]:
            kind = "convergence" if slot in CONVERGENCE_SELECTORS else "execution"
            differences[kind].append({"field": slot, "a": pair[0], "b": pair[1]})
    callbacks = (flatten(each["settings"]["callbacks"], "callbacks.") for each in shown)
    differences["execution"] += split_differences(*callbacks)["convergence"]
    for item in differences["convergence"]:
        reasons = (request.recipe.record.differences.get(item["field"]) for request in (first, second))
        item["reason"] = " / ".join(dict.fromkeys(filter(None, reasons))) or None
    return {"a": a, "b": b, "notices": [*shown[0]["notices"], *shown[1]["notices"]], **differences}


def _fields(shown: dict[str, Any]) -> dict[str, Any]:
    return flatten(shown["config"]) | flatten(shown["settings"]["objective"], "objective.")


def _in_worker(worker: Worker, other: str) -> list[dict[str, Any]]:
    return [describe_recipe(request) for request in (worker.request, Request.from_json(other))]
