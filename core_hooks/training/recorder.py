"""The callback that writes the run folder and draws the progress bar."""

import math
import time
from typing import Any, TextIO

import torch
from megatron.bridge.training.callbacks import Callback
from megatron.core.utils import unwrap_model

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.plan.plan import Plan
from core_hooks.runs.checkpoints import saved_step
from core_hooks.runs.metrics import MetricsFile
from core_hooks.training.collectives import gather
from core_hooks.training.manifest import build_manifest
from core_hooks.training.meter import Meter
from core_hooks.training.progress import Progress
from core_hooks.training.saver import Saver


class Recorder(Callback):
    """Runs on every rank, since the last pipeline stage has the loss; only rank 0 writes."""

    def __init__(self, plan: Plan, meter: Meter, saver: Saver, terminal: TextIO) -> None:
        self._plan, self._meter, self._saver, self._terminal = plan, meter, saver, terminal
        self._manifest = build_manifest(plan)  # now, before Bridge hangs run-time objects on the config
        self._metrics: MetricsFile | None = None
        self._progress: Progress | None = None
        self._first_step = True
        self._started = self._lr = 0.0

    def _open(self, context: Any) -> None:
        if (step := context.state.train_state.step) < self._plan.start.step:
            raise MegaplugError(
                f"Bridge loaded step {step} instead of step {self._plan.start.step}, so the run stopped before it "
                f"could overwrite anything. Restore the files of {self._plan.config.checkpoint.load}."
            )
        if self._metrics is None and torch.distributed.get_rank() == 0:
            self._plan.folder.write_manifest(self._manifest)
            self._metrics = MetricsFile(self._plan.folder.metrics_file, step)
            self._progress = Progress(self._terminal, step, context.state.cfg.train.train_iters)

    on_eval_start = _open

    def on_train_start(self, context: Any) -> None:
        if context.state.cfg.logger.wandb_project:
            wandb = context.state.wandb_logger
            self._manifest["wandb_run_id"] = gather(wandb and wandb.run.id)[-1]
        self._open(context)

    def on_train_step_start(self, context: Any) -> None:
        self._meter.tokens = self._meter.supervised_tokens = 0
        groups = [group for group in context.optimizer.param_groups if not group.get("is_decoupled_lr")]
        self._lr = float(groups[0]["lr"]) if groups else 0.0
        self._started = time.perf_counter()

    def on_train_step_end(self, context: Any) -> None:
        loss = (context.loss_dict or {}).get("lm loss")
        norm = None if context.grad_norm is None else float(context.grad_norm)
        totals = [
            0.0 if loss is None else float(loss),
            loss is not None,
            self._meter.tokens,
            self._meter.supervised_tokens,
            not (context.skipped_iter or math.isfinite(norm or 0)),  # FP16 skips a step that overflows
            bool(self._saver.signals.received),
        ]
        if torch.distributed.get_world_size() > 1:
            summed = torch.tensor(totals, dtype=torch.float64, device="cuda")
            torch.distributed.all_reduce(summed)
            totals = summed.tolist()
        seconds = time.perf_counter() - self._started
        loss_sum, reporters, tokens, supervised, exploded, signalled = totals
        step, mean = context.state.train_state.step + 1, loss_sum / (reporters or 1)
        if self._first_step:
            self._first_step = False
            self._record_kernels(context.model)
        if self._metrics and self._progress and reporters:
            self._metrics.record(
                step,
                loss=mean,
                grad_norm=norm,
                lr=self._lr,
                tokens=int(tokens),
                supervised_tokens=int(supervised),
                seconds=seconds,
            )
            self._progress.step(step, mean, int(tokens), seconds)
        if not math.isfinite(mean):
            raise self._saver.diverged(f"The loss at step {step} is {mean}")
        if exploded:
            raise self._saver.diverged(f"The gradient at step {step} is not finite")
        self._saver.stepped(context.state, signalled=bool(signalled))

    def on_eval_end(self, context: Any) -> None:
        loss = (context.total_loss_dict or {}).get("lm loss")
        everyone = gather((None if loss is None else float(loss), dict(self._meter.source_losses), self._saver.best()))
        self._meter.source_losses.clear()
        losses, sources, best = zip(*everyone, strict=True)
        step, loss = context.state.train_state.step, next((each for each in losses if each is not None), None)
        if self._metrics and self._progress:
            validation: dict[str, Any] = {"loss": loss}
            for name in sorted(set().union(*sources)):
                total, count = map(sum, zip(*(each[name] for each in sources if name in each), strict=True))
                validation.setdefault("sources", {})[name] = total / count if count else None
            self._metrics.record(step, validation=validation)
            self._progress.validation(step, validation)
        if loss is not None:
            self._saver.validated(step, loss, best[0])

    def on_checkpoint_save(self, context: Any) -> None:
        if self._metrics and not self._manifest["saved"] and saved_step(self._plan.config.checkpoint.save):
            self._manifest["saved"] = True
            self._plan.folder.write_manifest(self._manifest)

    def on_test_end(self, context: Any) -> None:
        self._meter.source_losses.clear()

    def _record_kernels(self, model: list[Any]) -> None:
        mine: dict[str, set[str]] = {"format": self._meter.formats}
        for slot, choice in self._plan.components.backends.items():
            observe = choice.record.kernels or (upstream.dispatcher_classes if slot == "dispatcher" else None)
            if observe:
                mine[slot] = {kernel for chunk in unwrap_model(model) for kernel in observe(chunk)}
        everyone = gather(mine)
        if self._metrics:
            seen = {slot: sorted(set().union(*(each[slot] for each in everyone))) for slot in mine}
            self._manifest["format"] = "+".join(seen.pop("format")) or None
            self._manifest["kernels"] = seen
            self._plan.folder.write_manifest(self._manifest)

    def on_train_end(self, context: Any) -> None:
        if self._metrics and self._plan.components.platform.record.device == "cuda":
            self._manifest["peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
            self._plan.folder.write_manifest(self._manifest)

    def close(self) -> None:
        if self._progress:
            self._progress.close()

    def finish(self) -> None:
        if self._progress:
            save = self._plan.config.checkpoint.save
            saved = f"step {step} is saved in {save}" if (step := saved_step(save)) else "no checkpoint was saved"
            if best := self._saver.describe_best():
                saved += f"; {best}"
            ended = (
                "Stopped" if self._saver.step < self._plan.config.train.train_iters and not self._first_step else "Done"
            )
            again = " The same command resumes." * bool(ended == "Stopped" and step)
            print(f"{ended}: {self._progress.summary()}{saved}.{again}", file=self._terminal)
