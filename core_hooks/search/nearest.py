"""For a job that does not fit, find the layout that fits with the fewest changes."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from core_hooks.api.errors import MegaplugError
from core_hooks.api.problems import Problems
from core_hooks.config.offload import OFFLOAD_SLOT
from core_hooks.plan.plan import Plan
from core_hooks.search import choices
from core_hooks.search.find import confirm_layouts, open_trials
from core_hooks.search.ranking import Candidate, Ranking, rankings
from core_hooks.search.refusal import explain_no_layout
from core_hooks.search.trials import Trial, Trials
from core_hooks.shape.model import Shape

_KEY_GROUPS = [
    *([key] for key in choices.PARALLEL_KEYS.values()),
    choices.MICRO_BATCH_KEYS,
    choices.RECOMPUTE_KEYS,
    choices.OFFLOAD_KEYS,
    [OFFLOAD_SLOT],
]
"""Changing any number of keys in one group counts as one change."""


def with_nearest_layout(plan: Plan) -> Plan:
    """If the plan does not fit its GPUs, extend that problem with a layout that fits, or with what it would take."""
    if not plan.memory_problem:
        return plan
    message = plan.memory_problem
    # If the search itself fails, the problem is reported without advice.
    with contextlib.suppress(MegaplugError), open_trials(plan.request, plan.machine, fixed=()) as (trials, shape):
        assert shape, "A plan that has a memory estimate has a known shape."
        if advice := _advise(trials, shape, plan.world_size):
            message += f"\n{advice}"
    problems = tuple(message if problem == plan.memory_problem else problem for problem in plan.problems)
    return replace(plan, problems=problems)


def _advise(trials: Trials, shape: Shape, ranks: int) -> str | None:
    problems = Problems()
    for ranking in rankings(trials, shape, ranks):
        layouts = confirm_layouts(trials, _nearest_first(ranking), 1, problems)
        if not layouts:
            continue
        layout = layouts[0]
        memory = f"{layout.memory_gib:.1f} GiB a GPU"
        if layout.host_memory_gib:
            memory += f", and {math.ceil(layout.host_memory_gib)} GiB of CPU memory a node"
        return f"The nearest plan that fits takes {memory}. Add: {shlex.join(layout.overrides)}"
    if problems:
        # Some layout may fit, but the job has another fault, so there is nothing reliable to advise.
        return None
    return str(explain_no_layout(trials, shape, ranks, lora_argument="peft=lora"))


def _nearest_first(ranking: Ranking) -> Iterator[Trial]:
    """Yield the trials that fit, ordered by their number of changes and then by speed.

    A trial has at least as many changes as its parallel sizes do, so distant layouts are tuned only when needed.
    """
    candidates = sorted(ranking.candidates(), key=_count_changed_sizes)
    pending: list[Trial] = []
    for changed_sizes, group in groupby(candidates, _count_changed_sizes):
        pending.sort(key=_changes_then_speed)
        while pending and _count_changes(pending[0]) < changed_sizes:
            yield pending.pop(0)
        for candidate in group:
            if ranking.could_fit(candidate):
                pending += ranking.fitting_trials(candidate)
    yield from sorted(pending, key=_changes_then_speed)


def _count_changed_sizes(candidate: Candidate) -> int:
    return len(candidate.trial.settings.keys() & choices.PARALLEL_KEYS.values())


def _count_changes(trial: Trial) -> int:
    return sum(any(key in trial.settings for key in group) for group in _KEY_GROUPS)


def _changes_then_speed(trial: Trial) -> tuple[int, float]:
    return _count_changes(trial), -trial.speed
