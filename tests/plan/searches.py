"""Runs where Bridge is imported: many searches, each beside what `check` makes of it."""

import itertools
from unittest import mock

import fit_speed

from core_hooks import Hardware, Machine, MegaplugError
from core_hooks.contracts import split_differences
from core_hooks.estimate.components import estimate_speed
from core_hooks.estimate.speed.estimate import Assumptions
from core_hooks.estimate.speed.rates import Rates
from core_hooks.launch import preflight
from core_hooks.plan import weights
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.memory import job_of
from core_hooks.request.request import Request
from core_hooks.search import Measured, find_layouts, trials, with_nearest_layout
from core_hooks.search.fit_speedups import plan_fitted_run
from core_hooks.upstream.tree import snapshot
from core_hooks.verbs.check import check_recipe
from core_hooks.verbs.train.choose import choose
from core_hooks.verbs.train.job import Job


def _machine(on):
    return Machine.described(Hardware.parse(on))


def _sized(recipe, words, on):
    return plan_without_data(Request.create(recipe, words), _machine(on), ranks=Hardware.parse(on).count)


def search(recipe, words, on):
    """The best layout, with `check`'s report on it and the convergence fields in which it differs from one GPU's."""
    found = find_layouts(Request.create(recipe, words), _machine(on), Hardware.parse(on).count, count=1)
    if not found.layouts:
        return {"refusal": str(found.refusal), "can_size": found.can_size}
    planned = [*words, *found.layouts[0].overrides]
    before, after = (snapshot(_sized(recipe, *each).config) for each in ((words, "b300:1"), (planned, on)))
    changed = [each["field"] for each in split_differences(before, after)["convergence"]]
    return {**vars(found.layouts[0]), "check": check_recipe(Request.create(recipe, planned), on), "changed": changed}


def searches(cases):
    return [search(*case) for case in cases]


def with_measured(recipe, words, on, cases):
    """The note and the best speed for each case of further words, counts of lengths and whether they are documents."""
    results = []
    for more, counts, are_documents in cases:
        measured = Measured(dict(counts), are_documents)
        found = find_layouts(Request.create(recipe, [*words, *more]), _machine(on), 1, count=1, measured=measured)
        results.append({**found.rows.describe(), "speed": found.layouts[0].tokens_per_second})
    return results


def lengths_behind_train_and_advice(data, words, out):
    """The mean lengths with which `train` and `check` time their layouts, and how often each previews the data."""
    from megaplug_parquet_blend.training import length_preview

    def watch(work):
        with (
            mock.patch.object(trials, "estimate_speed", wraps=estimate_speed) as timed,
            mock.patch.object(length_preview, "training_split", wraps=length_preview.training_split) as previewed,
        ):
            work()
        means = {call.args[3].sample_lengths.mean for call in timed.call_args_list}
        return {"means": sorted(means), "previews": previewed.call_count}

    flags = dict.fromkeys(["ignore_memory", "allow_changes", "allow_mismatch", "lora"], False)
    job = Job.create(model="qwen35_2b", data=[data], overrides=words, out=out, seq_length=4096, epochs=None, **flags)
    too_large = Request.create("hf_sft_config", ["model=qwen35_2b", f"dataset.raw_train_data_path={data}", *words])
    return {
        "train": watch(lambda: choose(job.request, job.found, _machine("h100:1"))),
        "advice": watch(lambda: with_nearest_layout(plan_without_data(too_large, _machine("rtx4090:1"), ranks=1))),
    }


def by_hand(recipe, words, on, axes):
    """The memory and speed of every combination of `axes` that has no problem."""
    found = []
    for combination in itertools.product(*axes):
        plan = _sized(recipe, [*words, *" ".join(combination).split()], on)
        if not plan.problems:
            backends = plan.components.backends
            job = job_of(plan, backends)
            found.append([plan.memory["total"], estimate_speed(job, plan.machine, backends, Assumptions())])
    return found


def refusal_of_run(recipe, words, on, out):
    preflight.this_machine = lambda: _machine(on)
    try:
        preflight.preflight(Request.create(recipe, words, out=out), None, Hardware.parse(on).count)
    except MegaplugError as error:
        return str(error)


def work_of_a_fitted_run(recipe, words, on, out):
    """The notices of a run's plan, and how often it prepared the data and checked the checkpoint paths."""
    from core_hooks.builtin import datasets

    with (
        mock.patch.object(datasets, "PreparedData", wraps=datasets.PreparedData) as prepared,
        mock.patch.object(weights, "checkpoint_problems", wraps=weights.checkpoint_problems) as checked,
    ):
        request = Request.create(recipe, words, out=out)
        plan = plan_fitted_run(request, _machine(on), ranks=Hardware.parse(on).count).checked()
    return {
        "notices": plan.request.notices,
        "prepared": prepared.call_count,
        "checked": checked.call_count,
        "keeps_catalog": plan.request.catalog is request.catalog,
    }


def fitted():
    cases = fit_speed.cases()
    rows = [case.row(Rates()) for case in cases]
    held_out = fit_speed.table(row for row in rows if row["held_out"])
    long = [row["speed"] for row in fit_speed.on_long_rows(Rates())]
    found = vars(fit_speed.fit(cases))
    return {"found": found, "shipped": vars(Rates()), "rows": rows, "table": held_out, "long": long}
