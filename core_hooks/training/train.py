"""One rank: put the components into the model, and hand over to Bridge's loop."""

import contextlib
import os
import re
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, TextIO

import torch
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.gpt_step import forward_step
from torch.distributed.checkpoint.api import CheckpointException

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import Dispatcher, Speedup
from core_hooks.check.memory import ways_to_save_memory
from core_hooks.config.components import names_by_slot
from core_hooks.config.tree import plain
from core_hooks.launch.failures import full_disk
from core_hooks.launch.signals import shield_forks
from core_hooks.launch.stalls import RESUME
from core_hooks.runs.checkpoints import Checkpoints
from core_hooks.runs.folder import locked
from core_hooks.training.collectives import gather
from core_hooks.training.gpu_memory import Communicators, configure_allocator
from core_hooks.training.integrity import missing_base, verify_start
from core_hooks.training.keeper import Keeper
from core_hooks.training.loggers import continue_wandb
from core_hooks.training.meter import Meter
from core_hooks.training.preflight import Ready
from core_hooks.training.recorder import Recorder
from core_hooks.training.spawned import shielding_spawns
from core_hooks.training.watchdog import Watchdog

_NOT_FINITE = re.compile(r"found (?:NaN|Inf) in local (forward loss|grad)")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_NO_GPU_MEMORY = re.compile(
    r"Failed to CUDA calloc|CUDA (error: )?out of memory|Cuda failure.*out of memory|_ALLOC_FAILED"
)


def train(
    ready: Ready,
    terminal: TextIO,
    failed: Callable[[BaseException], None],
    step: Callable[..., Any] | None = None,
    started: Callable[[], None] = lambda: None,
) -> int | None:
    """Return the signal that stopped the run, if one did. From the call of `started` on, a signal makes it save."""
    step = _sped_up(ready, step or forward_step)
    meter, keeper = Meter(step), Keeper(ready, int(os.environ["RANK"]), started)
    recorder = Recorder(ready, meter, keeper, terminal)
    watchdog = Watchdog(ready.folder.path, keeper, terminal, failed)
    explain = partial(_explain, ready=ready, keeper=keeper, watchdog=watchdog)
    upstream.before_wrapping(ready.config, lambda chunks: watchdog.start())
    upstream.before_wrapping(ready.config, partial(_install, ready))
    continue_wandb(ready.config.logger, ready.earlier)
    shield_forks()
    if ready.draft.platform.record.device == "cuda" and ready.late_variables:
        configure_allocator()
    with contextlib.ExitStack() as stack:
        if keeper.checkpoints:
            if not keeper.checkpoints.path.absolute().is_relative_to(ready.folder.path):
                keeper.checkpoints.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(keeper.checkpoints.path, "checkpoint.save"))
            keeper.checkpoints.repair()  # the other ranks read nothing before they have met this one
        upstream.before_wrapping(ready.config, lambda chunks: _prepare_loading(ready, keeper, stack))
        stack.enter_context(shielding_spawns())
        stack.enter_context(upstream.hiding_secrets())
        stack.callback(recorder.close)
        stack.callback(watchdog.close)
        stack.enter_context(upstream.saving(keeper.save, keeper.after_step, prunes=keeper.manages))
        try:
            callbacks = [recorder, keeper, watchdog, _IntoOptimizer(ready), Communicators()]
            upstream.train(ready.config, meter, callbacks, lambda error: failed(explain(error)))
        except SystemExit as stop:  # Bridge's way to end early
            if stop.code:
                raise
        except (Exception, CheckpointException) as error:
            if (explained := explain(error)) is error:
                raise
            raise explained from error
        if not keeper.stopped_by:
            keeper.tidy()
        elif keeper.checkpoints:
            keeper.checkpoints.settle()  # an asynchronous save has only just ended
    recorder.finish()
    return keeper.stopped_by


def _prepare_loading(ready: Ready, keeper: Keeper, stack: contextlib.ExitStack) -> None:
    """When the ranks have met, and before Bridge reads a checkpoint."""
    verify_start(ready.config)
    if ready.earlier:
        if keeper.checkpoints:
            keeper.checkpoints.restore_trackers(ready.start)
        torch.distributed.barrier()
    if ready.start:
        saved = Checkpoints(Path(ready.config.checkpoint.load)).config(ready.start).get("optimizer", {})
        stack.enter_context(upstream.loading_other_rates(saved, ready.config.optimizer))


def _explain(error: BaseException, ready: Ready, keeper: Keeper, watchdog: Watchdog) -> BaseException:
    """The same error, unless it is one of those that a long run must expect."""
    if found := _NOT_FINITE.search(str(error)):
        what = "gradient" if found[1] == "grad" else "loss"
        return keeper.diverged(f"The {what} after step {keeper.step} is not finite")
    if found := _NO_GPU_MEMORY.search(str(error)):
        estimate = f", where the estimate was {ready.memory['total']:.1f} GiB" if ready.memory else ""
        return MegaplugError(
            f"Rank {os.environ['RANK']} ran out of GPU memory after step {keeper.step}{estimate} ({found[0]}). "
            f"{ways_to_save_memory(ready.config)}"
        )
    if _TIMED_OUT.search(str(error)) and (stuck := watchdog.stuck()):
        return MegaplugError(f"{stuck.text} Rank {os.environ['RANK']} timed out. {RESUME}")
    if message := full_disk(ready.config.checkpoint.save, ready.folder.path, error=error):
        return MegaplugError(message)
    if found := re.search(r"mismatch after resume \(.* vs (.*) from checkpoint\): not supported", str(error)):
        return MegaplugError(  # Bridge's own remedy is already the default
            f"The checkpoint's optimizer state loads only at its own tensor and pipeline sizes, {found[1]}. Resume "
            "with those, and checkpoint.dist_ckpt_optim_fully_reshardable=true makes later checkpoints load at any."
        )
    if "Unknown checkpoint format" in str(error) and (missing := missing_base(ready.config)):
        return missing
    if isinstance(error, CheckpointException):  # which is no Exception
        return RuntimeError(str(error)).with_traceback(error.__traceback__)
    return error


def _speedups(ready: Ready) -> list[Speedup]:
    return [choice.record for choice in ready.draft.backends.values() if isinstance(choice.record, Speedup)]


def _sped_up(ready: Ready, step: Callable[..., Any]) -> Callable[..., Any]:
    for speedup in _speedups(ready):
        if speedup.wrap_step:
            step = wraps(step)(speedup.wrap_step(step))  # Bridge reads attributes of its step
    return step


class _IntoOptimizer(Callback):
    def __init__(self, ready: Ready) -> None:
        self._speedups = _speedups(ready)

    def on_train_start(self, context: Any) -> None:
        for speedup in self._speedups:
            speedup.install_optimizer(context.optimizer)


def _install(ready: Ready, chunks: list[Any]) -> None:
    _require_ranks_alike(ready)
    for slot, choice in ready.draft.backends.items():
        backend = choice.record
        for chunk in chunks:
            names = [name for name, _ in chunk.named_parameters()]
            if isinstance(backend, Dispatcher) and backend.factory:
                upstream.replace_dispatchers(chunk, backend.factory)
            backend.install(chunk)
            if changed := {name for name, _ in chunk.named_parameters()}.symmetric_difference(names):
                raise MegaplugError(
                    f"{slot}={backend.name} changed the model's parameters ({min(changed)}), so plain Bridge could "
                    "not read the checkpoints. Its install function must keep them as they are."
                )


def _require_ranks_alike(ready: Ready) -> None:
    """Nodes can differ in what is installed, and would then train different models without a sign."""
    plugins = ready.plan.catalog.plugins
    mine = {
        "plugins": [plugin.label for plugin in plugins if plugin.records],
        "components": names_by_slot(ready.draft.components),
        "data": plain(ready.data.fingerprint),
    }
    everyone = gather(mine)
    for rank in range(1, torch.distributed.get_world_size()):
        for what, first in everyone[0].items():
            if everyone[rank][what] != first:
                raise MegaplugError(
                    f"Ranks 0 and {rank} differ in their {what}: {first} against {everyone[rank][what]}. "
                    "Give every node the same packages, files and MEGAPLUG_DISABLE."
                )
