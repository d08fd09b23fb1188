"""`megaplug rehearse`: a toy model on CPU ranks in the recipe's real layout, against one process."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from core_hooks import upstream
from core_hooks.api.machine import Hardware
from core_hooks.config.components import choose_platform
from core_hooks.config.describe import examine_on, own_hardware
from core_hooks.config.tree import read
from core_hooks.plan import Plan
from core_hooks.stack.probe import this_machine
from core_hooks.training.preflight import Ready, platform_lines, say

TOLERANCE = {"loss": 1e-5, "grad_norm": 1e-3}
"""Relative. FP32 sums in another order differ by about 1e-7 at first, and the gradient norm magnifies that."""

UNPROVEN = (
    "GPU kernels and dispatchers, BF16 rounding, CUDA graphs, communication overlap, speed, "
    "and memory beyond the estimate of `megaplug check`"
)
_LAYOUT = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "sequence_parallel": "sequence_parallel",
    "recompute": "recompute_granularity",
}

type Train = Callable[[Ready, Callable[..., Any]], None]
"""Fork the ranks of a run, with that forward step, and wait for them."""


def rehearse(plan: Plan, folder: Path, terminal: TextIO, train: Train) -> dict[str, Any]:
    started = time.monotonic()
    say(terminal, *plan.all_notices(), f"{plan.recipe.exact_name}: importing Megatron")
    real = examine_on(plan, own_hardware(plan), plan.nproc)
    real.check_data(epochs=False)  # a rehearsal has a length of its own
    real.problems.raise_if_any()

    from core_hooks.config.examine import Examination
    from core_hooks.rehearsal.toy import SAVED_AT, STEPS, VOCABULARY, Role, Toy, default_ranks

    ranks = plan.nproc or default_ranks(real.config.model, real.ranks)
    pad_multiple = read(real.config, "dataset.offline_packing_specs.pad_seq_to_mult")
    machine = replace(this_machine(), hardware=Hardware("cpu"))
    on_cpu = replace(plan, overrides=[each for each in plan.overrides if each.key != "platform"])

    def run(role: Role, title: str) -> tuple[Ready, Toy]:
        say(terminal, f"  {title}")
        toy, own = Toy(role, ranks, folder, pad_multiple), replace(on_cpu, out=str(folder / role))
        examination = Examination(own, machine, choose_platform(own, machine), described=False, rehearsal=toy)
        examination.resolve(ranks if role == "layout" else 1)
        examination.check_data()
        ready = Ready.of(examination)
        ready.folder.create()
        with contextlib.ExitStack() as patches:
            patches.enter_context(upstream.vocabulary_of(VOCABULARY))
            if ready.config.peft and role != "adapters":
                patches.enter_context(upstream.adapters_from(str(folder / "adapters/checkpoints/iter_0000001")))
            train(ready, folding_step(VOCABULARY))
        return ready, toy

    run("weights", "making the toy's weights")
    if real.config.peft:
        run("adapters", "making its adapters")
    single, _ = run("single", f"steps 1 to {STEPS} in one process")
    run("layout", f"steps 1 to {SAVED_AT} on {ranks} ranks, and a checkpoint")
    layout, toy = run("layout", f"steps {SAVED_AT + 1} to {STEPS} on {ranks} ranks, resumed")

    ours, theirs = _metrics(layout), _metrics(single)
    problems = list(_disagreements(ours, theirs))
    if layout.start != SAVED_AT:
        problems.append(f"The second run started at step {layout.start}, not from the checkpoint of step {SAVED_AT}.")
    return {
        **plan.identity(),
        "ok": not problems,
        "problems": problems,
        "ranks": ranks,
        "layout": {name: getattr(layout.config.model, field) for name, field in _LAYOUT.items()},
        "resumed_from": layout.start,
        "steps": [
            {"step": a["step"], "loss": a["loss"], "single_loss": b["loss"]}
            | {"grad_norm": a["grad_norm"], "single_grad_norm": b["grad_norm"]}
            for a, b in zip(ours, theirs, strict=False)
        ],
        "replaced": [
            *toy.replaced,
            *_swaps(real.draft.components, layout),
            *map(str.strip, platform_lines(layout.draft)),
        ],
        "unproven": UNPROVEN,
        "seconds": time.monotonic() - started,
    }


def folding_step(vocabulary: int) -> Callable[..., Any]:
    """Bridge's step on ids taken modulo `vocabulary`: a real one would cost each CPU rank gigabytes of logits."""
    from megatron.bridge.training.gpt_step import forward_step

    def fold(batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {key: batch[key] % vocabulary for key in ("tokens", "labels") if batch.get(key) is not None}

    def step(state: Any, batches: Any, *rest: Any) -> Any:
        return forward_step(state, None if batches is None else map(fold, batches), *rest)

    return step


def _metrics(ready: Ready) -> list[dict[str, Any]]:
    return [json.loads(line) for line in ready.folder.metrics_file.read_text().splitlines()]


def _disagreements(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> Iterator[str]:
    if len(ours) != len(theirs):
        yield f"The layout trained {len(ours)} steps, and one process {len(theirs)}."
    for a, b in zip(ours, theirs, strict=False):
        for name, tolerance in {**TOLERANCE, "supervised_tokens": 0}.items():
            if a[name] is None or b[name] is None or abs(a[name] - b[name]) > tolerance * abs(b[name]):
                yield f"Step {a['step']}: {name} is {a[name]} in the layout and {b[name]} in one process."


def _swaps(real: dict[str, dict[str, Any]], ready: Ready) -> Iterator[str]:
    here = ready.draft.components
    for slot, each in real.items():
        if slot not in here:
            yield f"{slot}: left out"
        elif here[slot]["name"] != each["name"]:
            yield f"{slot}: {here[slot]['name']} for {each['name']}"
