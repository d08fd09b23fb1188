"""`megaplug rehearse`: a toy model on CPU ranks in the recipe's real layout, against one process."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

from core_hooks import upstream
from core_hooks.launch.launcher import ask_worker
from core_hooks.launch.preflight import platform_lines, say
from core_hooks.launch.worker import Worker
from core_hooks.plan.build import build_plan
from core_hooks.plan.machines import own_machine, without_gpus
from core_hooks.plan.plan import Plan
from core_hooks.request.overrides import Override
from core_hooks.request.request import Request
from core_hooks.runs.metrics import read_steps
from core_hooks.stack.probe import this_machine
from core_hooks.upstream.tree import read
from core_hooks.verbs.options import Options
from core_hooks.verbs.rehearse.toy import SAVED_AT, STEPS, VOCABULARY, Role, Toy, default_ranks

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


def rehearse(recipe: str, overrides: Sequence[str] = (), **options: Unpack[Options]) -> dict[str, Any]:
    """Train a toy of the model on CPU ranks in the real layout. The result's `ok` says if it matched one process."""
    return ask_worker(Request.create(recipe, overrides, **options), _in_worker, forks=True)


def _in_worker(worker: Worker) -> dict[str, Any]:
    request, folder, terminal, started = worker.request, worker.scratch, worker.terminal, time.monotonic()
    say(terminal, *request.all_notices(), f"{request.recipe.exact_name}: importing Megatron")
    real = build_plan(request, own_machine(request), "rehearse").checked()
    ranks = request.nproc or default_ranks(real.config.model, real.world_size)
    pad_multiple = read(real.config, "dataset.offline_packing_specs.pad_seq_to_mult")
    machine = without_gpus(this_machine())
    # Callbacks are left out, since they may stop the toy or report it as the real run.
    kept = [each for each in request.overrides if each.key.partition(".")[0] not in ("platform", "callbacks")]
    on_cpu = replace(request, overrides=[*kept, Override("callbacks", "none")])

    def run(role: Role, title: str) -> tuple[Plan, Toy]:
        say(terminal, f"  {title}")
        toy, own = Toy(role, ranks, folder, pad_multiple), replace(on_cpu, out=str(folder / role))
        plan = build_plan(own, machine, "run", ranks=ranks if role == "layout" else 1, shrink=toy).checked()
        plan.folder.create()
        with contextlib.ExitStack() as patches:
            patches.enter_context(upstream.vocabulary_of(VOCABULARY))
            if plan.config.peft and role != "adapters":
                patches.enter_context(upstream.adapters_from(str(folder / "adapters/checkpoints/iter_0000001")))
            worker.fork_ranks(plan, sys.stderr, folding_step(VOCABULARY))
        return plan, toy

    run("weights", "making the toy's weights")
    if real.config.peft:
        run("adapters", "making its adapters")
    single, _ = run("single", f"steps 1 to {STEPS} in one process")
    run("layout", f"steps 1 to {SAVED_AT} on {ranks} ranks, and a checkpoint")
    layout, toy = run("layout", f"steps {SAVED_AT + 1} to {STEPS} on {ranks} ranks, resumed")

    ours, theirs = (read_steps(each.folder.metrics_file) for each in (layout, single))
    problems = list(_disagreements(ours, theirs))
    if layout.start.step != SAVED_AT:
        problems.append(
            f"The second run started at step {layout.start.step}, not from the checkpoint of step {SAVED_AT}."
        )
    return {
        **request.identity(),
        "ok": not problems,
        "problems": problems,
        "objective": layout.components.objective.record.name,
        "ranks": ranks,
        "layout": {name: getattr(layout.config.model, field) for name, field in _LAYOUT.items()},
        "resumed_from": layout.start.step,
        "steps": [
            {"step": a["step"], "loss": a["loss"], "single_loss": b["loss"]}
            | {"grad_norm": a["grad_norm"], "single_grad_norm": b["grad_norm"]}
            for a, b in zip(ours, theirs, strict=False)
        ],
        "replaced": [
            *toy.replaced,
            *_swaps(real.components.describe(), layout),
            *map(str.strip, platform_lines(layout)),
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
        folded: Any = None if batches is None else map(fold, batches)
        return forward_step(state, folded, *rest)

    return step


def _disagreements(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> Iterator[str]:
    if len(ours) != len(theirs):
        yield f"The layout trained {len(ours)} steps, and one process {len(theirs)}."
    for a, b in zip(ours, theirs, strict=False):
        for name, tolerance in {**TOLERANCE, "supervised_tokens": 0}.items():
            if a[name] is None or b[name] is None or abs(a[name] - b[name]) > tolerance * abs(b[name]):
                yield f"Step {a['step']}: {name} is {a[name]} in the layout and {b[name]} in one process."


def _swaps(real: dict[str, dict[str, Any]], plan: Plan) -> Iterator[str]:
    here = plan.components.describe()
    for slot, each in real.items():
        if slot not in here:
            yield f"{slot}: left out"
        elif here[slot]["name"] != each["name"]:
            yield f"{slot}: {here[slot]['name']} for {each['name']}"
