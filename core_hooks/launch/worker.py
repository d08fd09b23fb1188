"""The processes that import Megatron: `python -m core_hooks.launch.worker TASK SCRATCH_FOLDER`."""

import contextlib
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import Platform
from core_hooks.config.describe import check_recipe, describe_recipe
from core_hooks.export.request import Request
from core_hooks.launch.failures import Failures, describe
from core_hooks.launch.process import Forked, die_with_parent, exit_now, first_failure
from core_hooks.launch.ranks import local_ranks
from core_hooks.launch.signals import Relay, Signals
from core_hooks.plan import Plan
from core_hooks.stack.probe import this_machine
from core_hooks.training.preflight import Ready, preflight, restart_notice, say

type Step = Callable[..., Any] | None
"""A forward step to use instead of Bridge's."""


class Worker:
    """Each public method is a task that the launcher can ask for."""

    def __init__(self, scratch: Path, terminal: TextIO) -> None:
        self._scratch, self._terminal = scratch, terminal
        self._failures = Failures(scratch)
        self._plan = Plan.from_json((scratch / "plan.json").read_text())
        self._trained = False

    def show(self) -> dict[str, Any]:
        return describe_recipe(self._plan)

    def diff(self, other: str) -> list[dict[str, Any]]:
        return [describe_recipe(plan) for plan in (self._plan, Plan.from_json(other))]

    def check(self, on: str | None) -> dict[str, Any]:
        return check_recipe(self._plan, on)

    def rehearse(self) -> dict[str, Any]:
        from core_hooks.rehearsal.rehearse import rehearse

        return rehearse(
            self._plan, self._scratch, self._terminal, lambda ready, step: self._fork(ready, sys.stderr, step)
        )

    def export(self, request: dict[str, Any], folder: str) -> dict[str, Any]:
        catalog = self._plan.catalog
        # On the CPU if it can be: the whole model must fit, and the GPUs may be training.
        name = "cpu" if any(entry.record.name == "cpu" for entry in catalog.entries(Platform)) else "cuda"
        platform = catalog.find(Platform, name, "platform").record
        if reason := platform.unavailable(this_machine()):
            raise MegaplugError(f"Export needs the megaplug-cpu plugin or a GPU, and {reason}.")
        platform.activate()
        upstream.check()
        from core_hooks.export.convert import convert

        return convert(Request(**request), catalog, Path(folder))

    def preflight(self, forks: bool = False) -> tuple[int, dict[str, str]]:
        """Check everything, and return how many ranks are still to start, with which further variables.

        An import takes longer than a small run, so this process trains if it can: as a lone rank, or in `forks`.
        """
        ready = preflight(self._plan, self._terminal, self._plan.nproc)
        if ready.complete:
            return 0, {}
        if ready.world_size > 1 and not forks:
            return ready.world_size, ready.late_variables
        if ready.late_variables:
            say(self._terminal, restart_notice(ready.late_variables))
            return ready.world_size, ready.late_variables
        if forks:
            self._fork(ready, self._terminal, None)
        else:
            os.environ.update(*local_ranks(1))
            self._train(ready, self._terminal)
        return 0, {}

    def preflight_and_fork(self) -> tuple[int, dict[str, str]]:
        return self.preflight(forks=True)

    def rank(self) -> None:
        with self._reporting(int(os.environ["RANK"])):
            self._train(preflight(self._plan, None, int(os.environ["WORLD_SIZE"])), self._terminal)

    def fork(self, count: int) -> None:
        self._fork(preflight(self._plan, None, count), self._terminal, None)

    def _fork(self, ready: Ready, terminal: TextIO, step: Step) -> None:
        import torch

        import core_hooks.training.train  # noqa: F401

        def rank_main(variables: Mapping[str, str]) -> None:
            os.environ.update(variables)
            torch.set_num_threads(max(1, _cores() // ready.world_size))
            self._train(ready, terminal, step)

        gc.freeze()  # or each rank's collector writes to every shared page, and so copies it
        ranks = [Forked(partial(rank_main, variables)) for variables in local_ranks(ready.world_size)]
        with Signals().restoring():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a signal to every process must leave the ranks time to save
            failure = first_failure(ranks)
        if failure:
            self._failures.report_exit(failure[0], ranks[failure[0]].pid, failure[1])
            exit_now(1)

    def _train(self, ready: Ready, terminal: TextIO, step: Step = None) -> None:
        with self._reporting(int(os.environ["RANK"])) as failed:
            from core_hooks.training.train import train

            self._trained = True
            if number := train(ready, terminal, failed, step, partial(Relay.enrol, self._scratch)):
                (self._scratch / "stopped").write_text(str(number))

    @contextlib.contextmanager
    def _reporting(self, rank: int | None) -> Iterator[Callable[[BaseException], None]]:
        def failed(error: BaseException) -> None:
            self._failures.report(describe(error, rank), unexpected=not isinstance(error, MegaplugError))

        try:
            yield failed
        except Exception as error:  # noqa: BLE001 - the launcher shows it
            try:
                failed(error)
                traceback.print_exc()
            finally:
                exit_now(1)

    def _do(self, task: str) -> None:
        with self._reporting(None):
            result = getattr(self, task)(**json.loads((self._scratch / "arguments.json").read_text()))
            (self._scratch / "result.json").write_text(json.dumps(result))
        if not self._trained:  # profilers and loggers finish their files in the interpreter's shutdown
            exit_now(0)


def _cores() -> int:
    asked = os.environ.get("MEGAPLUG_THREADS", "")
    return int(asked) if asked.isdecimal() else len(os.sched_getaffinity(0))


def main(task: str, scratch: str) -> None:
    die_with_parent()
    if task in (
        "preflight_and_fork",
        "fork",
        "rehearse",
    ):  # a thread pool does not survive a fork; the ranks start their own
        os.environ["MEGAPLUG_THREADS"] = os.environ.get("OMP_NUM_THREADS", "")
        os.environ["OMP_NUM_THREADS"] = "1"
    terminal = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    Worker(Path(scratch), terminal)._do(task)


if __name__ == "__main__":
    main(*sys.argv[1:])
