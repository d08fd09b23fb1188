"""In the server: resolve a recipe, as it is or as a toy, and train it on CPU ranks."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import AttentionBackend, DatasetSource, Dispatcher, ModelProvider, Speedup
from core_hooks.config.components import choose_platform
from core_hooks.config.describe import describe_recipe
from core_hooks.config.draft import Rehearsal, lacks_data
from core_hooks.config.examine import Examination
from core_hooks.launch.process import exit_now
from core_hooks.launch.ranks import local_ranks
from core_hooks.plan import Plan
from core_hooks.rehearsal.rehearse import folding_step
from core_hooks.rehearsal.toy import VOCABULARY, Toy
from core_hooks.runs.metrics import read_metrics
from core_hooks.stack.probe import this_machine
from core_hooks.testing.server import report, run_forked
from core_hooks.training.preflight import Ready
from core_hooks.training.train import train


def show(plan: Plan, folder: Path) -> dict[str, Any]:
    return describe_recipe(plan)


def metrics(plan: Plan, folder: Path) -> list[dict[str, Any]]:
    return _metrics(_resolve(plan, None, None), folder, None)


def toy_metrics(plan: Plan, folder: Path, steps: int, speedup: str | None) -> list[dict[str, Any]]:
    ready = toy(plan, folder, steps=steps)
    if speedup:
        record = plan.catalog.find(Speedup, speedup, "speedup").record
        if f"speedup.{record.name}" not in ready.draft.backends:
            raise MegaplugError(f"The speedup cannot be checked on a CPU. {' '.join(ready.draft.notices)}")
    with upstream.vocabulary_of(VOCABULARY):
        return _metrics(ready, folder, folding_step(VOCABULARY))


def toy(plan: Plan, folder: Path, *, steps: int = 1, ranks: int = 1, own_data: bool = False) -> Ready:
    """The recipe as a rehearsal shrinks it. Several `ranks` share the experts.

    With `own_data`, a generated sample stands in only where the source needs files and none is named.
    """

    def shrink(config: Any, provider: ModelProvider | None, source: DatasetSource | None) -> None:
        if own_data and source and not lacks_data(config, source):
            source = replace(source, sample=None)
        Toy("weights", 1, folder, pad_multiple=None)(config, provider, source)
        model, train = config.model, config.train
        if ranks > 1 and (not model.num_moe_experts or model.num_moe_experts % ranks):
            raise MegaplugError(f"This check needs a model whose experts divide among {ranks} ranks. Choose another.")
        model.expert_model_parallel_size = ranks
        if model.mtp_num_layers:
            model.mtp_loss_scaling_factor = 0.0  # its mean is over the row, so it depends on the packing
        train.train_iters, train.global_batch_size = steps, 4 * ranks * train.micro_batch_size
        config.checkpoint.load = config.checkpoint.save = None

    return _resolve(plan, ranks, shrink)


def require_chosen(ready: Ready, slot: str) -> None:
    """In a toy, a backend that cannot run gives way to another, which would pass in its place."""
    name, kind = str(ready.plan.selected(slot)), slot.partition(".")[2] or None
    entry: Any = ready.plan.catalog.find(AttentionBackend if kind else Dispatcher, name, slot, kind)
    if ready.draft.backends[slot].entry.exact_name != entry.exact_name:
        reason = entry.record.unavailable(_machine(), ready.config) or "it takes no packed rows; choose padded data"
        raise MegaplugError(f"{slot}={name} cannot be checked on a CPU: {reason}.")


def train_ranks(ready: Ready, folder: Path, step: Callable[..., Any] | None) -> None:
    def rank(variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        train(ready, sys.stderr, partial(report, folder), step)

    ready.folder.create()
    if not run_forked([partial(rank, variables) for variables in local_ranks(ready.world_size)], folder):
        exit_now(1)


def _metrics(ready: Ready, folder: Path, step: Callable[..., Any] | None) -> list[dict[str, Any]]:
    train_ranks(ready, folder, step)
    return read_metrics(ready.folder.metrics_file)


def _machine() -> Machine:
    return replace(this_machine(), hardware=Hardware("cpu"))


def _resolve(plan: Plan, ranks: int | None, shrink: Rehearsal | None) -> Ready:
    platform = choose_platform(plan, _machine())
    platform.record.activate()
    examination = Examination(plan, _machine(), platform, described=False, download=True, rehearsal=shrink)
    examination.resolve(ranks)
    examination.check_data()
    return Ready.of(examination)
