"""Train in one rank: install the run's components, and hand over to Bridge's training loop."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

import torch
from megatron.bridge.training.gpt_step import forward_step
from torch.distributed.checkpoint.api import CheckpointException

from core_hooks import upstream
from core_hooks.api.callback import Callback, Run
from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import ForwardStep
from core_hooks.plan.base_weights import weight_format
from core_hooks.plan.memory import engine_room_gib
from core_hooks.plan.plan import Plan
from core_hooks.runs.callback_states import CallbackStates
from core_hooks.runs.checkpoints import Checkpoints
from core_hooks.runs.folder import locked, names_by_slot
from core_hooks.runs.migrations import first_release, predates_tied_head_fix
from core_hooks.runs.pin import Pin
from core_hooks.runs.provenance import Provenance, loaded_checkpoint
from core_hooks.runs.scores import Scores
from core_hooks.step.held_out import HeldOutPicker
from core_hooks.step.meter import Meter
from core_hooks.step.reference import Reference
from core_hooks.step.unshard import unknown_token_orders
from core_hooks.training import install
from core_hooks.training.base import BasePinning
from core_hooks.training.collectives import gather
from core_hooks.training.compiles import Compiles
from core_hooks.training.corrections import apply_model_corrections
from core_hooks.training.errors import explain_error
from core_hooks.training.events import Events
from core_hooks.training.gpu_memory import CommunicatorWarmup, configure_allocator
from core_hooks.training.integrity import verify_starting_checkpoints
from core_hooks.training.loggers import Loggers
from core_hooks.training.progress import Progress
from core_hooks.training.proof import Proof
from core_hooks.training.recorder import Recorder
from core_hooks.training.saver import Saver
from core_hooks.training.scoring import Scoring
from core_hooks.training.signals import shield_forks, shielding_spawns
from core_hooks.training.starting_adapter import with_starting_adapter
from core_hooks.training.token_rows import with_token_rows
from core_hooks.training.vocabulary import fitting_vocabulary
from core_hooks.training.watchdog import Watchdog
from core_hooks.upstream import mends, tied_head
from core_hooks.upstream.joined_weights import joining_on_gpu
from core_hooks.upstream.tree import plain


@dataclass(frozen=True, kw_only=True)
class _Callbacks:
    """These are the host's own callbacks. `events` calls those of the plugins."""

    saver: Saver
    recorder: Recorder
    progress: Progress
    compiles: Compiles
    events: Events
    watchdog: Watchdog
    loggers: Loggers


def train(
    plan: Plan,
    terminal: TextIO,
    on_failure: Callable[[BaseException], None],
    bridge_step: ForwardStep | None = None,
    on_started: Callable[[], None] = lambda: None,
) -> int | None:
    """Train, and return the signal that stopped the run, if one did.

    `on_failure` gets an error before this rank closes its connections, which makes the other ranks fail too.
    `on_started` is called once a signal would make the run save. `bridge_step` replaces Bridge's forward step.
    """
    has_reference = plan.components.objective.record.reference
    reference = Reference(Scores(plan.folder.path / "reference")) if has_reference else None
    meter = Meter(_held_out_picker(plan))
    step = install.build_step(plan, bridge_step or forward_step, meter, reference)

    # Scoring and the recorder read the config now, before any hook or run-time object is attached to it.
    scoring = Scoring(plan, reference, step.unmetered(with_objective=True), terminal) if reference else None
    callbacks = _build_callbacks(plan, step, meter, terminal, on_failure, on_started)
    proof = Proof(plan, step.unmetered(with_objective=False), callbacks.recorder.manifest, terminal)
    saver = callbacks.saver

    _register_setup_hooks(plan, callbacks.watchdog, terminal)
    shield_forks()
    if plan.components.platform.record.device == "cuda" and plan.late_variables:
        configure_allocator()

    with contextlib.ExitStack() as stack:
        _prepare_checkpoints(stack, plan, saver)
        stack.enter_context(shielding_spawns())
        stack.enter_context(upstream.hiding_secrets())
        stack.callback(callbacks.progress.close)
        stack.callback(callbacks.watchdog.close)
        _patch_model_loading(stack, plan, callbacks.recorder, terminal)
        stack.enter_context(proof.after_setup())
        if scoring:
            stack.enter_context(scoring.before_training())
        callbacks.compiles.start(stack)
        stack.enter_context(saver.in_bridge_loop())
        _run_bridge_loop(plan, step, callbacks, on_failure)
        saver.finish()
    callbacks.events.end()
    return saver.stopped_by


def _held_out_picker(plan: Plan) -> HeldOutPicker | None:
    """Under `base_weights` an export is scored on a few held-out samples, if the run's loss is the cross entropy."""
    is_wanted = weight_format(plan.components.backends) and plan.settings.objective is None
    return HeldOutPicker() if is_wanted and not any(unknown_token_orders(plan.config)) else None


def _build_callbacks(
    plan: Plan,
    step: ForwardStep,
    meter: Meter,
    terminal: TextIO,
    on_failure: Callable[[BaseException], None],
    on_started: Callable[[], None],
) -> _Callbacks:
    run = Run(config=plan.config, folder=plan.folder.path, rank=int(os.environ["RANK"]), step=plan.start.step)
    run.engine_room_gib = engine_room_gib(plan)
    states = CallbackStates(plan.folder.path / "callbacks.json", plan.settings.callbacks)
    if plan.start.earlier:
        states.load(plan.start.step)
    saver = Saver(plan, run, states, on_started)
    recorder = Recorder(plan, meter, terminal)
    progress = Progress(terminal, saver)
    compiles = Compiles(plan, terminal, recorder.manifest)
    host_callbacks: list[Callback] = [recorder, compiles]
    if run.rank == 0:
        host_callbacks.append(progress)
    events = Events(plan, run, step, meter, saver, host_callbacks)
    return _Callbacks(
        saver=saver,
        recorder=recorder,
        progress=progress,
        compiles=compiles,
        events=events,
        watchdog=Watchdog(plan.folder.path, saver, events, terminal, on_failure),
        loggers=Loggers(plan, recorder.manifest, terminal),
    )


def _register_setup_hooks(plan: Plan, watchdog: Watchdog, terminal: TextIO) -> None:
    """Have Bridge's setup install the components. A pre-wrap hook is the first place where collectives work."""
    backends = plan.components.backends
    upstream.before_wrapping(plan.config, lambda chunks: watchdog.start())
    upstream.before_wrapping(plan.config, lambda chunks: _require_identical_ranks(plan))
    upstream.before_wrapping(plan.config, partial(apply_model_corrections, plan, terminal))
    upstream.before_wrapping(plan.config, partial(install.into_model, backends))
    mends.mend_layer_specs()
    upstream.keep_adapter_gradients()
    upstream.before_training(partial(install.into_optimizer, backends))


def _require_identical_ranks(plan: Plan) -> None:
    """Nodes can differ in what is installed, and would then silently train different models."""
    local_setup = {
        "plugins": [plugin.label for plugin in plan.request.catalog.plugins if plugin.records],
        "components": names_by_slot(plan.components.describe()),
        "data": plain(plan.data.fingerprint),
    }
    first_setup, *other_setups = gather(local_setup)
    for rank, setup in enumerate(other_setups, start=1):
        for part, expected in first_setup.items():
            if setup[part] != expected:
                raise MegaplugError(
                    f"Ranks 0 and {rank} differ in their {part}: {expected} against {setup[part]}. "
                    "Give every node the same packages, files and MEGAPLUG_DISABLE."
                )


def _prepare_checkpoints(stack: contextlib.ExitStack, plan: Plan, saver: Saver) -> None:
    """Lock and repair the folder that the run saves to. Arrange to verify what it loads and to mark what it saves."""
    if checkpoints := saver.checkpoints:
        # The run folder's lock already covers a folder inside it.
        if not checkpoints.path.absolute().is_relative_to(plan.folder.path):
            checkpoints.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(checkpoints.path, "checkpoint.save"))
        # The other ranks load nothing until this one has joined the process group.
        checkpoints.repair()
    upstream.before_wrapping(plan.config, lambda chunks: _before_loading_checkpoint(stack, plan, saver))
    stack.enter_context(upstream.before_committing(partial(_write_provenance, plan)))


def _write_provenance(plan: Plan, checkpoint: Path) -> None:
    base = Pin.read(plan.folder) if plan.config.peft else None
    Provenance(first_release(plan.start.continued), base).write(checkpoint)


def _before_loading_checkpoint(stack: contextlib.ExitStack, plan: Plan, saver: Saver) -> None:
    verify_starting_checkpoints(plan.config)
    if plan.start.earlier:
        if saver.checkpoints:
            saver.checkpoints.restore_trackers(plan.start.step)
        torch.distributed.barrier()
    if plan.start.step and (folder := loaded_checkpoint(plan.config.checkpoint)):
        saved_config = Checkpoints.config_in(folder)
        stack.enter_context(
            upstream.allowing_changed_learning_rates(saved_config.get("optimizer", {}), plan.config.optimizer)
        )


def _patch_model_loading(stack: contextlib.ExitStack, plan: Plan, recorder: Recorder, terminal: TextIO) -> None:
    """Change how Bridge's setup builds and loads the vocabulary, the adapters and the base weights."""
    stack.enter_context(fitting_vocabulary(plan.config, plan.start.continued))
    if plan.config.peft:
        stack.enter_context(with_token_rows(plan, terminal, recorder.manifest))
        stack.enter_context(upstream.resuming_adapters_at_any_tp())
        if not predates_tied_head_fix(plan.start.continued):
            stack.enter_context(tied_head.adapting_tied_head_once())
        stack.enter_context(with_starting_adapter(plan, terminal))
    if base_format := weight_format(plan.components.backends):
        stack.enter_context(upstream.storing_base_weights(base_format.store))
    stack.enter_context(upstream.around_hf_load(joining_on_gpu))
    stack.enter_context(BasePinning(plan).during_setup())


def _run_bridge_loop(
    plan: Plan, step: ForwardStep, callbacks: _Callbacks, on_failure: Callable[[BaseException], None]
) -> None:
    explain = partial(explain_error, plan=plan, saver=callbacks.saver, watchdog=callbacks.watchdog)
    bridge_callbacks = [callbacks.loggers, callbacks.saver, callbacks.watchdog, CommunicatorWarmup(), callbacks.events]
    try:
        upstream.train(plan.config, step, bridge_callbacks, lambda error: on_failure(explain(error)))
    except SystemExit as stop:
        # Bridge ends a run early by exiting with status 0.
        if stop.code:
            raise
    except (Exception, CheckpointException) as error:
        explained = explain(error)
        if explained is error:
            raise
        raise explained from error
