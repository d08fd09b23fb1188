"""Show the loss, the speed and the time left: as a bar on a terminal, and as occasional lines in a batch job."""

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
    """Only rank 0 calls this callback."""

    def __init__(self, terminal: TextIO, saver: Saver) -> None:
        self._terminal = terminal
        self._saver = saver
        self._bar: tqdm[NoReturn] | None = None
        self._recent_steps: deque[tuple[int, float]] = deque(maxlen=20)
        """Each has its tokens and seconds. Medians are used, so that a slow first step soon stops counting."""

        self._first_step = 1
        self._first_loss: float | None = None
        self._last_loss: float | None = None
        self._first_reward: float | None = None
        self._last_reward: float | None = None
        self._last_line_time = 0.0
        self._last_validated_step = -1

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
        step = run.step
        total = run.config.train.train_iters
        loss = run.metrics["loss"]
        is_first = self._first_loss is None
        if is_first:
            self._first_step = step
            self._first_loss = loss
            self._first_reward = run.metrics.get("reward")
        self._last_loss = loss
        self._last_reward = run.metrics.get("reward")
        self._recent_steps.append((run.metrics["tokens"], run.metrics["seconds"]))
        step_seconds = statistics.median_low(seconds for _, seconds in self._recent_steps)
        time_left = tqdm.format_interval((total - step) * step_seconds)
        text = f"loss {loss:.4f}, {self._tokens_per_second():,.0f} tokens/s, {time_left} left"
        if "reward" in run.metrics:
            text = f"reward {run.metrics['reward']:.4f}, {text}"

        if self._bar is not None and not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
            return
        is_milestone = is_first or step == total or step % max(1, total // 10) == 0
        if is_milestone or time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            print(f"step {step}/{total}: {text}", file=self._terminal)

    def on_validation(self, run: Run) -> None:
        if run.step == self._last_validated_step:  # Bridge validates once more after the last step.
            return
        self._last_validated_step = run.step
        metrics = dict(run.metrics["validation"])
        sources = metrics.pop("sources", {})
        shown = {"validation loss": metrics.pop("loss")}
        if len(sources) > 1:
            shown |= {f"loss on {name}": loss for name, loss in sources.items()}
        shown |= metrics
        text = ", ".join(f"{name} {value:.4f}" for name, value in shown.items() if value is not None)
        tqdm.write(f"step {run.step}: {text}", file=self._terminal)

    def on_end(self, run: Run) -> None:
        save = run.config.checkpoint.save
        last_saved = saved_step(save)
        has_trained = self._first_loss is not None
        parts = []
        if self._first_reward is not None and self._last_reward is not None:
            parts.append(f"reward {self._first_reward:.4f} -> {self._last_reward:.4f}")
        if has_trained:
            speed = self._tokens_per_second()
            parts.append(f"loss {self._first_loss:.4f} -> {self._last_loss:.4f}, {speed:,.0f} tokens/s")
        parts.append(f"step {last_saved} is saved in {save}" if last_saved else "no checkpoint was saved")
        if best := self._saver.describe_best():
            parts.append(best)
        if has_trained and self._first_step > 1:
            parts[0] = f"from step {self._first_step} on, {parts[0]}"
        text = "; ".join(parts)

        is_early = run.step < (run.config.train.train_iters or 0)
        if is_early and run.stop_reason:
            line = f"Stopped at step {run.step}: {run.stop_reason}.\n{text[0].upper()}{text[1:]}."
        elif is_early and has_trained:
            line = f"Stopped: {text}. The same command resumes." if last_saved else f"Stopped: {text}."
        else:
            line = f"Done: {text}."
        print(line, file=self._terminal)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _tokens_per_second(self) -> float:
        return statistics.median_high(tokens / seconds for tokens, seconds in self._recent_steps)
