"""Translate the events of Bridge's loop into calls of megaplug's callbacks, with the same metrics on every rank."""

import contextlib
import math
import resource
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from megatron.bridge.training import callbacks as bridge
from megatron.core.utils import unwrap_model

from core_hooks.api.callback import Callback, Run, require_free_name
from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Config, ForwardStep
from core_hooks.plan.plan import Plan
from core_hooks.step.meter import Meter
from core_hooks.training.collectives import gather
from core_hooks.training.hf_weights import HfWeights
from core_hooks.training.saver import Saver
from core_hooks.upstream import Passes


class _StepCounts(NamedTuple):
    """After a step, each of these is summed over all ranks."""

    loss: float
    ranks_with_loss: float
    """Only the last pipeline stage has the loss, and no rank has it in a step that is skipped."""

    tokens: float
    supervised_tokens: float
    ranks_with_bad_gradient: float
    ranks_with_signal: float


class Events(bridge.Callback):
    def __init__(
        self, plan: Plan, run: Run, step: ForwardStep, meter: Meter, saver: Saver, host_callbacks: Sequence[Callback]
    ) -> None:
        """The `host_callbacks` are called last, so that they see what the plugins' callbacks have logged."""
        self._plan = plan
        self._run = run
        self._step = step
        self._meter = meter
        self._saver = saver
        self._host_callbacks = host_callbacks
        self._plugin_callbacks = list(plan.settings.callbacks.values())
        self._has_started = False
        self._step_start_time = 0.0
        self._lr = 0.0
        self._callback_results: dict[str, float] = {}
        self.is_generating = False
        """The callbacks may be waiting for a generator, which can take minutes for one call."""

    @contextlib.contextmanager
    def _maybe_generating(self) -> Iterator[None]:
        self.is_generating = self._plan.components.generator is not None
        try:
            yield
        finally:
            self.is_generating = False

    def _dispatch(self, event: Callable[[Callback], None], *, sync_requests: bool = True) -> None:
        for callback in self._plugin_callbacks:
            event(callback)
        if self._plugin_callbacks and sync_requests:
            self._sync_requests()
        for callback in self._host_callbacks:
            event(callback)

    def _sync_requests(self) -> None:
        """A callback may ask to save or to stop on one rank only, and then every rank must do it."""
        run = self._run
        saves, reasons, best_steps = zip(*gather((run.wants_save, run.stop_reason, run.best_step)), strict=True)
        run.wants_save = any(saves)
        run.stop_reason = next((reason for reason in reasons if reason), None)
        run.best_step = best_steps[0]

    def _start_once(self, context: bridge.CallbackContext) -> None:
        if self._has_started:
            return
        run = self._run
        loaded_step = context.state.train_state.step
        expected_step = self._plan.start.step
        if loaded_step < expected_step:
            raise MegaplugError(
                f"Bridge loaded step {loaded_step} instead of step {expected_step}, so the run stopped before it could "
                f"overwrite anything. Restore the files of {run.config.checkpoint.load}."
            )
        self._has_started = True
        run.step = loaded_step
        run.model = unwrap_model(context.model)
        run.optimizer = context.optimizer
        run.hf_weights = HfWeights(self._plan, context.model)
        self._dispatch(lambda callback: callback.on_start(run))

    def on_eval_start(self, context: bridge.CallbackContext) -> None:
        # A run that only validates never gets `on_train_start`.
        self._start_once(context)
        self._start_validation()

    def _start_validation(self) -> None:
        """Keep the metrics that the callbacks return on rank 0, until the validation's other results are there."""
        results = {}
        with self._saver.saving_on_failure(), self._maybe_generating():
            for callback in self._plugin_callbacks:
                for name, value in (callback.on_validation_start(self._run) or {}).items():
                    require_free_name(name)
                    results[name] = float(value)
        self._callback_results = gather(results)[0] if self._plugin_callbacks else {}

    def on_train_start(self, context: bridge.CallbackContext) -> None:
        self._start_once(context)
        if self._run.stop_reason:
            raise SystemExit(0)  # This is how Bridge itself ends a run early.
        train_state = context.state.train_state
        if self._run.step == 0 and train_state.do_valid and _validates_before_training(self._run.config):
            self._validate_step_zero(Passes(context.state, context.model, train_state))

    def _validate_step_zero(self, passes: Passes) -> None:
        """Step 0 has no checkpoint to go back to, so neither the saver nor a plugin's callback gets this result."""
        with passes.preserving_run_state():
            self._start_validation()
        losses = passes.validate(self._step)
        if losses is None:
            return
        self._run.metrics["validation"] = self._validation_metrics(losses)
        for callback in self._host_callbacks:
            callback.on_validation(self._run)

    def on_train_step_start(self, context: bridge.CallbackContext) -> None:
        self._meter.tokens = self._meter.supervised_tokens = 0
        assert context.optimizer
        groups = [group for group in context.optimizer.param_groups if not group.get("is_decoupled_lr")]
        self._lr = float(groups[0]["lr"]) if groups else 0.0
        self._step_start_time = time.perf_counter()
        # Only now does `step` count a step that Bridge has skipped.
        self._run.step = context.state.train_state.step
        with self._saver.saving_on_failure(), self._maybe_generating():
            for callback in self._plugin_callbacks:
                callback.on_step_start(self._run)

    def on_train_step_end(self, context: bridge.CallbackContext) -> None:
        run = self._run
        losses = context.loss_dict or {}
        grad_norm = None if context.grad_norm is None else float(context.grad_norm)
        # FP16 training skips a step whose gradient overflows, and goes on.
        has_bad_gradient = not context.skipped_iter and not math.isfinite(grad_norm or 0)
        local_counts = _StepCounts(
            loss=float(losses.get("lm loss", 0.0)),
            ranks_with_loss="lm loss" in losses,
            tokens=self._meter.tokens,
            supervised_tokens=self._meter.supervised_tokens,
            ranks_with_bad_gradient=has_bad_gradient,
            ranks_with_signal=bool(self._saver.signals.received),
        )
        local_peak_gib = _peak_memory_gib(self._plan.components.platform.record.device)
        peak_gib, counts = _all_reduce_step(local_peak_gib, local_counts)
        seconds = time.perf_counter() - self._step_start_time
        loss = counts.loss / (counts.ranks_with_loss or 1)

        run.step = context.state.train_state.step + 1
        run.metrics = {}
        if counts.ranks_with_loss:
            run.metrics = {
                "loss": loss,
                "grad_norm": grad_norm,
                "lr": self._lr,
                "tokens": int(counts.tokens),
                "supervised_tokens": int(counts.supervised_tokens),
                "seconds": seconds,
                "peak_memory_gib": peak_gib,
                **self._objective_metrics(losses),
            }
            self._dispatch(lambda callback: callback.on_step(run))
        if not math.isfinite(loss):
            raise self._saver.divergence_error(f"The loss at step {run.step} is {loss}")
        if counts.ranks_with_bad_gradient:
            raise self._saver.divergence_error(f"The gradient at step {run.step} is not finite")
        self._saver.record_step(context.state, signalled=bool(counts.ranks_with_signal))

    def on_eval_end(self, context: bridge.CallbackContext) -> None:
        run = self._run
        validation = self._validation_metrics(context.total_loss_dict or {})
        loss = validation["loss"]
        best = gather(self._saver.best())[0]  # Only rank 0 knows which checkpoints exist.
        run.step = context.state.train_state.step
        run.metrics["validation"] = validation
        self._dispatch(lambda callback: callback.on_validation(run))
        if loss is not None:
            self._saver.record_validation(run.step, loss, best)

    def _validation_metrics(self, losses: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        local_loss = float(losses["lm loss"]) if "lm loss" in losses else None
        loss_by_rank, sources_by_rank = zip(*gather((local_loss, dict(self._meter.source_losses))), strict=True)
        self._meter.source_losses.clear()
        loss = next((each for each in loss_by_rank if each is not None), None)
        validation: dict[str, Any] = {"loss": loss, **self._objective_metrics(losses), **self._callback_results}
        for name in sorted(set().union(*sources_by_rank)):
            sums_and_counts = [sources[name] for sources in sources_by_rank if name in sources]
            loss_sum = sum(each for each, _ in sums_and_counts)
            tokens = sum(count for _, count in sums_and_counts)
            validation.setdefault("sources", {})[name] = loss_sum / tokens if tokens else None
        return validation

    def on_checkpoint_save(self, context: bridge.CallbackContext) -> None:
        while self._saver.committed:
            self._dispatch_save(self._saver.committed.pop(0))

    def _dispatch_save(self, step: int) -> None:
        self._dispatch(lambda callback: callback.on_save(self._run, step))

    def on_test_end(self, context: bridge.CallbackContext) -> None:
        self._meter.source_losses.clear()

    def end(self) -> None:
        """Call this after Bridge has returned. The process groups are gone by then, so it uses no collective."""
        if self._has_started:
            self._dispatch(lambda callback: callback.on_end(self._run), sync_requests=False)

    def _objective_metrics(self, losses: Mapping[str, torch.Tensor]) -> dict[str, float]:
        """Return the objective's own metrics on every rank. Only the last pipeline stage computes them."""
        if self._plan.settings.objective is None:
            return {}
        local_metrics = {name: float(value) for name, value in losses.items() if name != "lm loss"}
        return max(gather(local_metrics), key=len)


def _validates_before_training(config: Config) -> bool:
    # An external data loader may not be built twice, and CUDA graphs rely on the order of the forward passes.
    is_possible = config.dataset.dataloader_type != "external" and config.model.cuda_graph_impl == "none"
    return is_possible and config.validation.start_eval_at_iter == 0


def _peak_memory_gib(device: str) -> float:
    """Return this rank's peak so far: of allocated tensors on a GPU, and of resident memory on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _all_reduce_step(peak_gib: float, counts: _StepCounts) -> tuple[float, _StepCounts]:
    """Return the largest peak and the summed counts of all ranks.

    One all-reduce does both, because each rank puts its peak into a slot of its own.
    """
    world_size = torch.distributed.get_world_size()
    if world_size == 1:
        return peak_gib, counts
    peaks = [0.0] * world_size
    peaks[torch.distributed.get_rank()] = peak_gib
    totals = torch.tensor([*peaks, *counts], dtype=torch.float64, device="cuda")
    torch.distributed.all_reduce(totals)
    values = totals.tolist()
    return max(values[:world_size]), _StepCounts(*values[world_size:])
