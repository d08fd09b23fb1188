"""Decide when the run saves and stops, and which checkpoints it keeps."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.bridge.training.state import GlobalState

from core_hooks import upstream
from core_hooks.api.callback import Run
from core_hooks.api.errors import AllRanksError, MegaplugError
from core_hooks.plan.plan import Plan
from core_hooks.runs.callback_states import CallbackStates
from core_hooks.runs.checkpoints import Checkpoints, fsync_file, saved_step
from core_hooks.runs.metrics import describe_unsaved_best, read_metrics, validation_losses
from core_hooks.training.collectives import gather
from core_hooks.training.integrity import record_checksums
from core_hooks.training.signals import Signals


class Saver(Callback):
    """Every rank has one, and all decide alike from what `Events` has gathered. Only rank 0 changes the folder."""

    def __init__(self, plan: Plan, run: Run, states: CallbackStates, on_started: Callable[[], None]) -> None:
        self._plan = plan
        self._run = run
        self._states = states
        self._on_started = on_started
        self.signals = Signals()
        self.stopped_by: int | None = None
        """This is the signal on which the run is stopping."""

        self.step = plan.start.step
        """This is the last step whose loss was finite."""

        save = plan.config.checkpoint.save
        self.manages_checkpoints = bool(save) and "://" not in save
        """Checkpoints in a remote store are left to Bridge."""

        self.checkpoints = Checkpoints(Path(save)) if self.manages_checkpoints and run.rank == 0 else None
        self.committed: list[int] = []
        """These checkpoints are complete, and the callbacks have not been told of them yet."""

        self._most_recent_k = plan.config.checkpoint.most_recent_k
        self._validation_losses: dict[int, float] = {}
        self._last_saved_step: int | None = None
        self._uncommitted: set[int] = set()
        self._committed_best_step: int | None = plan.start.earlier.get("best_step")
        """This becomes `run.best_step` once that checkpoint is complete. Until then the previous best one is kept."""

        self._saved_only_as_best: set[int] = set()
        """These steps have a checkpoint only because a callback judged them best."""

        self._has_improved = False
        self._needs_pruning = False
        self._is_writing = False
        self._eval_schedule: tuple[Any, Any] | None = None
        """This holds `eval_interval` and `start_eval_at_iter` while they are changed for the last step."""

    @contextlib.contextmanager
    def in_bridge_loop(self) -> Iterator[None]:
        with upstream.saving(self._save, self._after_step, prunes=self.manages_checkpoints) as save_before_failing:
            self._save_before_failing = save_before_failing
            yield

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Save the steps so far if all ranks fail in the block, which must lie between two steps."""
        try:
            yield
        except AllRanksError as error:
            if not self._save_before_failing():
                raise
            if self.checkpoints:
                self.checkpoints.sync_committed()
            # The first rank to fail gets the others killed, so none may fail before rank 0 has finished its files.
            torch.distributed.barrier()
            raise MegaplugError(
                f"{error} Step {self._last_saved_step} is saved, and the same command resumes."
            ) from error

    def on_train_start(self, context: CallbackContext) -> None:
        self.step = context.state.train_state.step
        if self.checkpoints:
            losses = validation_losses(read_metrics(self._plan.folder.metrics_file))
            self._validation_losses = {step: loss for step, loss in losses.items() if step <= self.step}
            self._needs_pruning = True
        self.signals.listen()
        self._on_started()

    def record_step(self, state: GlobalState, *, signalled: bool) -> None:
        """Note a step whose loss was finite. `signalled` says whether any rank has received a stopping signal."""
        self.step = state.train_state.step + 1
        if self.step < self._plan.config.train.train_iters:
            if signalled:
                received = self.signals.received
                self.stopped_by = int(received[0] if received else signal.SIGTERM)
        elif state.train_state.do_valid:
            # Bridge would run the final validation after the last checkpoint, and a kill between the two would lose
            # it for good. So make it due now, inside the loop.
            validation = self._plan.config.validation
            self._eval_schedule = (validation.eval_interval, validation.start_eval_at_iter)
            validation.eval_interval = 1
            validation.start_eval_at_iter = None

    def on_eval_start(self, context: CallbackContext) -> None:
        if self._eval_schedule:
            # This is the final validation. Restore the config before it is saved, and have Bridge skip its own.
            validation = self._plan.config.validation
            validation.eval_interval, validation.start_eval_at_iter = self._eval_schedule
            context.state.train_state.do_valid = False

    @property
    def is_saving(self) -> bool:
        """After the decision to stop, an asynchronous save may still be under way."""
        return self._is_writing or self.stopped_by is not None or self._run.stop_reason is not None

    def best(self) -> tuple[int, float] | None:
        """Return the step of the kept checkpoint with the lowest validation loss, and that loss."""
        step = self.checkpoints.best(self._validation_losses) if self.checkpoints else None
        return None if step is None else (step, self._validation_losses[step])

    def describe_best(self) -> str | None:
        best = self.best()
        if not best:
            return None
        step, loss = best
        return (
            describe_unsaved_best(self._validation_losses, step)
            or f"step {step} has the best validation loss, {loss:.4f}"
        )

    def record_validation(self, step: int, loss: float, best: tuple[int, float] | None) -> None:
        """`best` is what `best()` returned on rank 0 before this validation."""
        if not math.isfinite(loss):
            raise self.divergence_error(f"The validation loss at step {step} is {loss}")
        self._validation_losses[step] = loss
        keeps_best = self.manages_checkpoints and self._most_recent_k >= 0
        self._has_improved = keeps_best and (best is None or loss < best[1])

    def _after_step(self) -> tuple[bool, bool]:
        """Return whether to save now, regardless of the save interval, and whether to stop."""
        # Old checkpoints are deleted only once a finite loss has shown the newest one to be good.
        if self._needs_pruning:
            latest = self._prune()
            # An asynchronous save takes several steps, so prune again until it is committed.
            self._needs_pruning = latest < (self._last_saved_step or 0)

        config = self._plan.config
        should_stop = bool(self.stopped_by or (self._run.stop_reason and self.step < config.train.train_iters))
        should_save = self._has_improved or self._run.wants_save or should_stop
        self._has_improved = False
        self._run.wants_save = False

        is_best = self._run.best_step == self.step
        interval = config.checkpoint.save_interval
        is_at_interval = interval and self.step % interval == 0
        if is_best and not should_save and not is_at_interval:
            self._saved_only_as_best.add(self.step)
        return should_save or is_best, should_stop

    def _save(self, state: GlobalState, write: Callable[[], None]) -> None:
        """Wrap one of Bridge's saves. A step is written only once, since writing it again would first delete it."""
        step = state.train_state.step
        if step == self._last_saved_step:
            return
        if state.tensorboard_logger:
            state.tensorboard_logger.flush()
        if self.checkpoints:
            fsync_file(self._plan.folder.metrics_file)
            self.checkpoints.begin(step)
        if self._run.rank == 0:
            self._states.save(step, self.checkpoints.steps() if self.checkpoints else ())
        torch.distributed.barrier()
        self._uncommitted.add(step)
        self._is_writing = True
        write()
        self._is_writing = False
        self._last_saved_step = step
        if self.checkpoints:
            self.checkpoints.sync_committed()
            self._needs_pruning = True

    def on_checkpoint_save(self, context: CallbackContext) -> None:
        """Bridge calls this once it has committed a checkpoint, which for an asynchronous save is some steps later."""
        latest = gather(self.checkpoints.latest() if self.checkpoints else None)[0]
        if latest is not None and latest in self._uncommitted:
            self._uncommitted.remove(latest)
            record_checksums(Checkpoints(Path(self._plan.config.checkpoint.save)).folder(latest))
            self.committed.append(latest)
        elif not self.manages_checkpoints:
            # Checkpoints in a remote store get no checksums.
            self.committed += sorted(self._uncommitted)
            self._uncommitted.clear()

    def finish(self) -> None:
        """Call this once Bridge's loop has returned, and has so waited for any asynchronous save."""
        if not self.stopped_by:
            self._prune()
        elif self.checkpoints:
            self.checkpoints.sync_committed()

    def _prune(self) -> int:
        """Delete the checkpoints that are no longer needed, and return the latest committed step."""
        if not self.checkpoints:
            return 0
        latest = self.checkpoints.sync_committed()
        # A run that went back to an earlier step still has later checkpoints, which are not its own.
        own_latest = min(latest, self._last_saved_step or self._plan.start.step)
        if self._run.best_step and self._run.best_step <= own_latest:
            self._committed_best_step = self._run.best_step
        spared = {
            self.checkpoints.best(self._validation_losses),
            self._committed_best_step,
            self._plan.config.checkpoint.ckpt_step,
        }
        superseded = {step for step in self._saved_only_as_best - spared if step < own_latest}
        self.checkpoints.discard(superseded)
        self._saved_only_as_best -= superseded
        if self._most_recent_k >= 0:
            self.checkpoints.prune(self._most_recent_k, spared)
        return latest

    def divergence_error(self, cause: str) -> MegaplugError:
        save = self._plan.config.checkpoint.save
        remedy = "Lower optimizer.lr or check the data"
        latest = saved_step(save)
        if not latest:
            return MegaplugError(f"{cause}, so the run stopped. It has no checkpoint yet. {remedy}.")
        # No finite loss has been computed from the weights of the last step, so they may be the cause.
        steps = Checkpoints(Path(save)).steps()
        go_back = ""
        if latest == self.step and len(steps) > 1:
            go_back = f" If it is spoilt too, add checkpoint.ckpt_step={steps[-2]} once."
        return MegaplugError(
            f"{cause}, so the run stopped. The checkpoint of step {latest} is kept in {save}. "
            f"{remedy}, and resume with --allow-changes.{go_back}"
        )
