"""Loss, speed and time left: a bar on a terminal, and occasional lines in a batch job's output."""

import statistics
import time
from collections import deque
from typing import NoReturn, TextIO

from tqdm import tqdm

from core_hooks.api.callback import Callback, Run
from core_hooks.runs.checkpoints import saved_step
from core_hooks.training.saver import Saver

_SECONDS_BETWEEN_LINES = 30


class Progress(Callback):
    """Only rank 0 has it."""

    def __init__(self, terminal: TextIO, saver: Saver) -> None:
        self._terminal, self._saver = terminal, saver
        self._bar: tqdm[NoReturn] | None = None
        # A median, so that the first step's compiling does not distort the estimate for long.
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._losses: list[float] = []
        self._last_line = 0.0
        self._validated = -1

    def on_start(self, run: Run) -> None:
        self._bar = tqdm(
            total=run.config.train.train_iters,
            initial=run.step,
            file=self._terminal,
            disable=not self._terminal.isatty(),
            dynamic_ncols=True,
            bar_format="step {n}/{total} |{bar}| {desc}",
            desc="first step (kernels may compile for minutes)",
        )

    def on_step(self, run: Run) -> None:
        step, total, loss = run.step, run.config.train.train_iters, run.metrics["loss"]
        self._recent.append((run.metrics["tokens"], run.metrics["seconds"]))
        self._losses = [*self._losses[:1], loss]
        left = tqdm.format_interval((total - step) * statistics.median_low(s for _, s in self._recent))
        text = f"loss {loss:.4f}, {self._speed():,.0f} tokens/s, {left} left"
        if self._bar is not None and not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        elif (
            len(self._losses) == 1
            or step == total
            or step % max(1, total // 10) == 0
            or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        ):
            self._last_line = time.monotonic()
            print(f"step {step}/{total}: {text}", file=self._terminal)

    def on_validation(self, run: Run) -> None:
        if run.step != self._validated:  # Bridge validates once more after the last step
            self._validated, results = run.step, dict(run.metrics["validation"])
            sources = results.pop("sources", {})
            parts = {f"loss on {name}": loss for name, loss in sources.items() if len(sources) > 1}
            results = {"validation loss": results.pop("loss"), **parts, **results}
            text = ", ".join(f"{name} {value:.4f}" for name, value in results.items() if value is not None)
            tqdm.write(f"step {run.step}: {text}", file=self._terminal)

    def on_end(self, run: Run) -> None:
        save, parts = run.config.checkpoint.save, []
        if self._losses:
            parts.append(f"loss {self._losses[0]:.4f} -> {self._losses[-1]:.4f}, {self._speed():,.0f} tokens/s")
        parts.append(f"step {step} is saved in {save}" if (step := saved_step(save)) else "no checkpoint was saved")
        text = "; ".join(filter(None, [*parts, self._saver.describe_best()]))
        is_early = run.step < (run.config.train.train_iters or 0)
        if is_early and run.stop_reason:
            line = f"Stopped at step {run.step}: {run.stop_reason}.\n{text[0].upper()}{text[1:]}."
        elif is_early and self._losses:
            line = f"Stopped: {text}. The same command resumes." if step else f"Stopped: {text}."
        else:
            line = f"Done: {text}."
        print(line, file=self._terminal)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _speed(self) -> float:
        return statistics.median_high(tokens / seconds for tokens, seconds in self._recent)
