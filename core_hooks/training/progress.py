"""Loss, speed and time left: a bar on a terminal, and occasional lines in a batch job's output."""

import statistics
import time
from collections import deque
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, terminal: TextIO, start: int, total: int) -> None:
        self._terminal, self._start, self._total = terminal, start, total
        # A median, so that the first step's compiling does not distort the estimate for long.
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._losses: list[float] = []
        self._last_line = 0.0
        self._validated = -1
        self._bar = tqdm(
            total=total,
            initial=start,
            file=terminal,
            disable=not terminal.isatty(),
            dynamic_ncols=True,
            bar_format="step {n}/{total} |{bar}| {desc}",
            desc="first step (kernels may compile for minutes)",
        )

    def step(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        self._recent.append((tokens, seconds))
        self._losses = [*self._losses[:1], loss]
        left = tqdm.format_interval((self._total - step) * statistics.median_low(s for _, s in self._recent))
        text = f"loss {loss:.4f}, {self._speed():,.0f} tokens/s, {left} left"
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(step - self._bar.n)
        elif (
            step in (self._start + 1, self._total)
            or step % max(1, self._total // 10) == 0
            or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        ):
            self._last_line = time.monotonic()
            print(f"step {step}/{self._total}: {text}", file=self._terminal)

    def validation(self, step: int, validation: dict[str, Any]) -> None:
        if step != self._validated:  # Bridge validates once more after the last step
            self._validated = step
            losses = {"validation loss": validation["loss"], **validation.get("sources", {})}
            text = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items() if loss is not None)
            self._bar.write(f"step {step}: {text}", file=self._terminal)

    def close(self) -> None:
        self._bar.close()

    def summary(self) -> str:
        if not self._losses:
            return ""
        return f"loss {self._losses[0]:.4f} -> {self._losses[-1]:.4f}, {self._speed():,.0f} tokens/s; "

    def _speed(self) -> float:
        return statistics.median_high(tokens / seconds for tokens, seconds in self._recent)
