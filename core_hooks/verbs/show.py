"""`megaplug show`."""

from collections.abc import Sequence
from typing import Any, Unpack

from core_hooks.api.secrets import without_secrets
from core_hooks.launch.launcher import ask_worker
from core_hooks.launch.worker import Worker
from core_hooks.plan.build import build_plan
from core_hooks.plan.machines import own_machine
from core_hooks.request.request import Request
from core_hooks.upstream.tree import plain
from core_hooks.verbs.options import Options


def show(recipe: str, overrides: Sequence[str] = (), **options: Unpack[Options]) -> dict[str, Any]:
    """The recipe's components and final config, as on its own hardware."""
    return ask_worker(Request.create(recipe, overrides, **options), _in_worker)


def _in_worker(worker: Worker) -> dict[str, Any]:
    return describe_recipe(worker.request)


def describe_recipe(request: Request) -> dict[str, Any]:
    """The final config as on the recipe's own hardware, whatever this machine lacks."""
    plan = build_plan(request, own_machine(request), "show").checked()
    return {**plan.heading(), "config": without_secrets(plain(plan.config))}
