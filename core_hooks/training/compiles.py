"""A rank's kernels: have them compiled before the first step, and record those that it compiles itself."""

import contextlib
import json
import os
from typing import Any, TextIO

from core_hooks import upstream
from core_hooks.api.callback import Callback, Run
from core_hooks.compiling.caches import CACHES
from core_hooks.compiling.pool import Pool, failures, has_room, process_count
from core_hooks.compiling.ptxas import settle_ptxas
from core_hooks.compiling.tasks import cache_variables, tasks_of
from core_hooks.plan.plan import Plan


class Compiles(Callback):
    def __init__(self, plan: Plan, terminal: TextIO, manifest: dict[str, Any]) -> None:
        self._plan, self._manifest, self._rank = plan, manifest, int(os.environ["RANK"])
        self._terminal = terminal if self._rank == 0 else None
        self._file, self._step = plan.folder.path / "compiles.jsonl", plan.start.step + 1
        self._earlier = self._file.stat().st_size if self._file.exists() else 0
        self._tasks = tasks_of(plan)

    def start(self, stack: contextlib.ExitStack) -> None:
        """Before the model is built. Closing `stack` ends what still runs."""
        plan, variables = self._plan, cache_variables(self._tasks)
        os.environ.update(variables)  # or torch.compile would move Triton's cache into its own
        if self._tasks:
            settle_ptxas()
        processes = process_count(plan.machine.hardware, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        pool = stack.enter_context(Pool(self._tasks, processes))
        expected = [name for name, cache in CACHES.items() if cache.variable in variables]

        def before_first_step(optimizer: object) -> None:
            stack.enter_context(upstream.hearing_compiles(self._heard, expected))
            if "compiled" not in self._manifest:
                self._wait(pool)

        upstream.before_training(before_first_step)
        passes_early = plan.components.objective.record.reference or plan.config.validation.skip_train
        if passes_early or not has_room(plan.machine.hardware, (plan.memory or {}).get("total"), len(pool.pending)):
            self._wait(pool)

    def _wait(self, pool: Pool) -> None:
        self._manifest["compiled"] = report = pool.wait(self._terminal)
        for line in failures(report) if self._terminal else ():
            print(f"warning: {line} Its kernels compile on first use.", file=self._terminal)

    def _heard(self, compiler: str, kernel: str, seconds: float) -> None:
        line = {"step": self._step, "rank": self._rank, "compiler": compiler, "kernel": kernel}
        with contextlib.suppress(OSError), self._file.open("a") as file:  # a full disk has its own message
            file.write(json.dumps(line | {"seconds": round(seconds, 2)}) + "\n")

    def on_step(self, run: Run) -> None:
        self._step = run.step + 1

    def on_end(self, run: Run) -> None:
        if self._terminal and (late := self._after_first_step()):
            slowest = max(late, key=lambda line: line["seconds"])
            print(
                f"warning: {len({line['kernel'] for line in late})} of the kernels compiled after the first step; the "
                f"slowest, {slowest['kernel']}, took {slowest['seconds']:.1f} s. {self._file} lists them.",
                file=self._terminal,
            )

    def _after_first_step(self) -> list[dict[str, Any]]:
        """Of this start, on any rank."""
        lines = []
        for text in self._file.read_bytes()[self._earlier :].splitlines() if self._file.exists() else ():
            with contextlib.suppress(ValueError):  # nodes that append at once can tear a line
                lines.append(json.loads(text))
        return [line for line in lines if line["step"] > self._plan.start.step + 1]
