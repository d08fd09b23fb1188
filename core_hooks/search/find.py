"""Search for the fastest layouts of a request that `check` would pass."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.config.offload import OFFLOAD_SLOT, require_known_offload
from core_hooks.estimate.components import estimate_speed
from core_hooks.estimate.job import why_not_estimable
from core_hooks.estimate.node import offloaded_gib_per_node
from core_hooks.estimate.speed.estimate import Assumptions
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.machines import simulating_machine
from core_hooks.plan.memory import job_of, safe_gib
from core_hooks.plan.plan import Plan
from core_hooks.plan.selection import select_components
from core_hooks.plan.settle import draft_config
from core_hooks.request.request import Request
from core_hooks.search.conditional_speedups import paying_speedups
from core_hooks.search.lengths import Measured, RowContents, preview_rows, rows_of_samples
from core_hooks.search.ranking import rankings
from core_hooks.search.refusal import Refusal, explain_no_layout
from core_hooks.search.token_budget import raised_budget
from core_hooks.search.trials import Settings, Trial, Trials
from core_hooks.shape.model import Shape, read_shape

_PIPELINE_LAYOUT = "model.pipeline_model_parallel_layout"
_MAX_REJECTED = 8
"""The search gives up once this many candidates have failed the full check."""


@dataclass(frozen=True)
class Layout:
    """A way to run the job that fits, with its estimates."""

    overrides: Sequence[str]
    """Add these to the request's own overrides."""

    memory_gib: float
    host_memory_gib: float
    """Offload takes this much CPU memory on each node."""

    tokens_per_second: float
    """This counts all GPUs together."""


@dataclass(frozen=True)
class Search:
    """The result of a search."""

    layouts: Sequence[Layout] = ()
    """The fastest comes first."""

    can_size: bool = True
    refusal: Refusal | None = None
    """If there are no layouts, this gives the reason and the remedy."""

    rows: RowContents | None = None
    """If there are layouts, their speeds are for these rows."""


def find_layouts(
    request: Request, machine: Machine, ranks: int, *, count: int = 3, measured: Measured | None = None
) -> Search:
    """Find up to `count` layouts, keeping whatever the request's overrides set. This reads no weights.

    Unless the samples are `measured` already, it takes a quick look at the data for their lengths.
    Raise an error for a fault that no layout can fix.
    """
    with open_trials(request, machine, fixed=request.given, measured=measured) as (trials, shape):
        if not trials.machine.hardware.memory_gib:
            return _unsized("There is no GPU to size this job for. Name one, as in --on h100:8.")
        cause = why_not_estimable(trials.config, trials.components.provider)
        if cause or shape is None:
            remedy = "Give the layout yourself: `check` tests it against the rules, and `train` and `run` take it."
            return _unsized(f"This job cannot be sized, since {cause}.", remedy)
        if trials.config.model.pipeline_model_parallel_layout and _PIPELINE_LAYOUT in trials.fixed:
            return _unsized(f"A search cannot keep your {_PIPELINE_LAYOUT}. `check` sizes it.")

        problems = Problems()
        for ranking in rankings(trials, shape, ranks):
            layouts = confirm_layouts(trials, ranking.fastest_first(), count, problems)
            if layouts:
                return Search(sorted(layouts, key=lambda layout: -layout.tokens_per_second), rows=trials.rows)
        problems.raise_if_any()
        return Search(refusal=explain_no_layout(trials, shape, ranks))


def _unsized(*sentences: str) -> Search:
    return Search(can_size=False, refusal=Refusal(sentences))


@contextlib.contextmanager
def open_trials(
    request: Request, machine: Machine, fixed: Collection[str], measured: Measured | None = None
) -> Iterator[tuple[Trials, Shape | None]]:
    """Build the request's config once, to try layouts on within the block. The keys in `fixed` keep their values."""
    selection = select_components(request, machine)
    with simulating_machine(selection.machine):
        config = draft_config(selection)
        require_known_offload(request.selected(OFFLOAD_SLOT))
        shape = read_shape(config.model, selection.components.provider)
        # Without a GPU nothing is timed, so the data is left unread.
        source = selection.components.source if selection.machine.hardware.memory_gib else None
        rows = rows_of_samples(config, measured) if measured else preview_rows(config, source)
        yield Trials(request, selection.machine, selection.components, config, fixed, rows), shape


def confirm_layouts(trials: Trials, candidates: Iterable[Trial], count: int, problems: Problems) -> list[Layout]:
    """Plan the candidates as `check` would, and return the first `count` that pass and fit.

    If `problems` is still empty, it receives those of the first candidate that fails.
    """
    layouts = []
    limit_gib = safe_gib(trials.machine.hardware.memory_gib or 0)
    for trial in islice(candidates, count + _MAX_REJECTED):
        overrides = _as_overrides(trial.settings)
        request = trials.request.with_overrides(overrides)
        plan = plan_without_data(request, trials.machine, ranks=trial.job.parallel.world)
        if plan.problems or not plan.memory:
            if not problems:
                problems.extend(plan.problems)
        elif plan.memory["total"] <= limit_gib:
            # A run would raise the token budget by itself, so the layout has to show that.
            if raised := raised_budget(plan, plan.memory["total"]):
                plan = raised.plan
                overrides.append(raised.override)
            if (offer := paying_speedups(plan)) and offer.fits:
                plan = offer.plan
            layouts.append(_describe_layout(plan, overrides, trial.assumptions))
        if len(layouts) == count:
            break
    return layouts


def _as_overrides(settings: Settings) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def _describe_layout(plan: Plan, overrides: Sequence[str], assumptions: Assumptions) -> Layout:
    backends = plan.components.backends
    job = job_of(plan, backends)
    assert job and plan.memory, "A plan that has a memory estimate can be estimated."
    speed = estimate_speed(job, plan.machine, backends, assumptions)
    return Layout(overrides, plan.memory["total"], offloaded_gib_per_node(job, plan.machine), speed)
