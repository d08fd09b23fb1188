"""Fit the speed estimate's rates to the jobs measured on an H100, and print them with the table of its errors.

    python tests/plan/fit_speed.py

It needs no GPU. The rates go into core_hooks/estimate/speed/rates.py, and the table into docs/plan.md.
"""

import argparse
import runpy
import tomllib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from core_hooks import Hardware, Machine
from core_hooks.cli.options import configure_recipe, recipe_and_overrides
from core_hooks.estimate.components import estimate_speed
from core_hooks.estimate.speed.estimate import Assumptions
from core_hooks.estimate.speed.rates import Rates
from core_hooks.estimate.speed.samples import SampleLengths
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.memory import job_of
from core_hooks.plan.plan import Plan
from core_hooks.request.request import Request

BENCHMARKS = Path(__file__).parents[2] / "plugins/fast/benchmarks"
JOBS = runpy.run_path(str(BENCHMARKS / "jobs.py"))["JOBS"]
RESULTS = tomllib.loads((BENCHMARKS / "results.toml").read_text())
SPEED = RESULTS["speed"]
MEASURED = SPEED["jobs"]
TITLES = {"long": "Qwen3.5-2B SFT on samples of 32,768 tokens", "35b-4096": "35B-A3B LoRA in rows of 4,096"}
SUFFIXES = {"baseline": ", baseline", "graphs": ", with CUDA graphs"}
GSM8K = Assumptions(sample_lengths=SampleLengths({216: 1}), supervised_share=0.58, has_network=False)

GUESSES = {
    "collective_gpu_ms": 0.1,
    "activation_passes": 3.0,
    "unfused_passes": 4.0,
    "mixing_passes": 15.0,
    "layer_ms": 2.0,
    "routing_ms": 4.0,
    "module_ms": 1.0,
    "expert_ms": 0.2,
    "collective_ms": 0.3,
    "adapter_ms": 0.5,
    "step_ms": 15.0,
}
PULL = 0.1
"""There are nearly as many rates as figures. So a rate twice its guess costs as much as a figure that is 7% off."""


@dataclass(frozen=True)
class Case:
    name: str
    side: str
    plan: Plan

    @property
    def title(self):
        return TITLES.get(self.name, JOBS[self.name].title) + SUFFIXES.get(self.side, "")

    def estimate(self, rates):
        """Tokens a second on one GPU."""
        plan, backends = self.plan, self.plan.components.backends
        job = job_of(plan, backends)
        given = replace(GSM8K, rates=rates, sample_lengths=None if JOBS[self.name].sample else GSM8K.sample_lengths)
        return estimate_speed(job, plan.machine, backends, given) / plan.world_size

    def row(self, rates):
        run = MEASURED[self.name]["slow_cpu"][self.side]
        speed = run["tokens_per_second"]
        peak = run.get("peak_gib", 0)
        return {
            "job": self.title,
            "held_out": MEASURED[self.name].get("held_out", False),
            "speed": [speed, self.estimate(rates)],
            "memory": [peak, self.plan.memory["total"]],
        }


def case(name, side):
    """As speed.py runs it."""
    job, parser = JOBS[name], argparse.ArgumentParser()
    speedups = {"baseline": f"none {job.for_stock}", "speedups": "-cuda_graphs", "graphs": "[auto,cuda_graphs]"}
    words = f"{job.words} speedups={speedups[side]}"
    if words.startswith("hf_"):  # a run raises the budget of a generic recipe
        words += " max_tokens_per_gpu=16384"
    if "dataset=mock" in words:  # the vocabulary is then the tokenizer's
        words += " tokenizer.tokenizer_type=NullTokenizer tokenizer.vocab_size=49152"
    configure_recipe(parser)
    recipe, overrides = recipe_and_overrides(parser.parse_intermixed_args(words.split()))
    plugins = [BENCHMARKS / "stage.py", BENCHMARKS / "families.py"]
    request = Request.create(recipe, overrides, plugins=plugins, ignore_memory=True)
    machine = Machine.described(Hardware.parse(f"h100:{job.ranks}"))
    return Case(name, side, plan_without_data(request, machine, ranks=job.ranks).checked())


def cases():
    return [case(name, side) for name, job in MEASURED.items() for side in job["slow_cpu"]]


def fit(known):
    """Least squares on the logarithms of the speeds."""
    from scipy.optimize import least_squares

    fitted = [each for each in known if not MEASURED[each.name].get("held_out")]

    def rates(logs):
        return Rates(**{name: guess * np.exp(log) for (name, guess), log in zip(GUESSES.items(), logs, strict=True)})

    def errors(logs):
        speeds = [MEASURED[each.name]["slow_cpu"][each.side]["tokens_per_second"] for each in fitted]
        ratios = [each.estimate(rates(logs)) / speed for each, speed in zip(fitted, speeds, strict=True)]
        return [*np.log(ratios), *(PULL * logs)]

    best = rates(least_squares(errors, np.zeros(len(GUESSES))).x)
    return Rates(**{name: float(f"{value:.3g}") for name, value in asdict(best).items()})


def table(rows):
    lines = ["| Job | Error of the speed estimate | Error of the memory estimate |", "|---|---|---|"]
    for row in rows:
        speed, estimate = row["speed"]
        peak, memory = row["memory"]
        memory_error = f"{memory / peak - 1:+.1%}" if peak else ""
        lines.append(f"| {row['job']} | {estimate / speed - 1:+.0%} | {memory_error} |")
    return "\n".join(lines)


def on_the_fast_cpu(known, rates):
    for each in known:
        if run := MEASURED[each.name].get("fast_cpu", {}).get(each.side):
            yield each.row(rates) | {"speed": [run["tokens_per_second"], each.estimate(rates)], "memory": [0, 0]}


def in_the_main_table(rates):
    for name, run in SPEED["main_table"].items():
        each = case(name, "graphs" if run["has_graphs"] else "speedups")
        yield {"job": each.title, "speed": [run["tokens_per_second"], each.estimate(rates)], "memory": [0, 0]}


def on_long_rows(rates):
    for name, (_, _, speed, *_) in zip(("9b-262k", "4b-131k"), RESULTS["tables"]["long_rows"]["rows"], strict=True):
        each = case(name, "speedups")
        yield {"job": each.title, "speed": [speed, each.estimate(rates)], "memory": [0, 0]}


if __name__ == "__main__":
    known = cases()
    found = fit(known)
    every = [each.row(found) for each in known]
    print(found, "Fitted:", table(row for row in every if not row["held_out"]), sep="\n\n")
    print("\nHeld out:", table(row for row in every if row["held_out"]), sep="\n\n")
    print("\nWith the fast CPU:", table(on_the_fast_cpu(known, found)), sep="\n\n")
    print("\nIn the main table:", table(in_the_main_table(found)), sep="\n\n")
    print("\nOn long rows:", table(on_long_rows(found)), sep="\n\n")
