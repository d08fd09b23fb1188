"""The processes that import Megatron: `python -m core_hooks.launch.worker TASK SCRATCH_FOLDER`."""

import contextlib
import gc
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

from core_hooks.api.errors import MegaplugError
from core_hooks.config.describe import check_recipe, describe_recipe
from core_hooks.launch.failures import Failures, describe
from core_hooks.launch.process import WORKER, die_with_parent
from core_hooks.launch.ranks import free_port
from core_hooks.plan import Plan
from core_hooks.runs.folder import RunFolder
from core_hooks.training.preflight import Ready, preflight

type Step = Callable[..., Any] | None
"""A forward step to use instead of Bridge's."""


class Worker:
    """Each public method is a task that the launcher can ask for."""

    def __init__(self, scratch: Path, terminal: TextIO) -> None:
        self._scratch, self._terminal = scratch, terminal
        self._failures = Failures(scratch)
        self._plan = Plan.from_json((scratch / "plan.json").read_text())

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

    def preflight(self) -> int:
        """Check everything, and return how many ranks to start: none if the run is already complete."""
        ready = preflight(self._plan, self._terminal, self._plan.nproc)
        return 0 if ready.complete else ready.world_size

    def fork(self) -> None:
        """Import once, then fork the ranks: an import takes longer than a small run."""
        ready = preflight(self._plan, self._terminal, self._plan.nproc)
        if not ready.complete:
            self._fork(ready, self._terminal, None)

    def torchrun(self) -> None:
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        ranks = json.loads((self._scratch / "result.json").read_text())
        os.dup2(self._terminal.fileno(), 1)  # the ranks inherit only the standard streams
        os.environ["PYTHONSAFEPATH"] = "1"
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        try:
            run.main([f"--nproc-per-node={ranks}", *address, "-m", WORKER, "rank", str(self._scratch)])
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            self._ranks_failed(rank, failure.pid, failure.exitcode)

    def rank(self) -> None:
        with self._reporting(int(os.environ["RANK"])) as failed:
            _train(preflight(self._plan, None, int(os.environ["WORLD_SIZE"])), self._terminal, failed)

    def _fork(self, ready: Ready, terminal: TextIO, step: Step) -> None:
        import torch

        import core_hooks.training.train  # noqa: F401

        def rank_main(rank: int) -> None:
            die_with_parent()
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            torch.set_num_threads(max(1, _cores() // ready.world_size))
            with self._reporting(rank) as failed:
                _train(ready, terminal, failed, step)

        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ready.world_size))
        gc.freeze()  # or each rank's collector writes to every shared page, and so copies it
        try:
            torch.multiprocessing.start_processes(rank_main, (), ready.world_size, start_method="fork")
        except torch.multiprocessing.ProcessExitedException as error:
            self._ranks_failed(error.error_index, error.error_pid, error.exit_code)

    def _ranks_failed(self, rank: int, process: int, status: int) -> NoReturn:
        self._failures.report_exit(rank, process, status)
        _exit(1)

    @contextlib.contextmanager
    def _reporting(self, rank: int | None) -> Iterator[Callable[[BaseException], None]]:
        def failed(error: BaseException) -> None:
            self._failures.report(describe(error, rank), unexpected=not isinstance(error, MegaplugError))

        try:
            yield failed
        except Exception as error:  # noqa: BLE001 - the launcher shows it
            failed(error)
            traceback.print_exc()
            _exit(1)

    def _do(self, task: str) -> None:
        with self._reporting(None):
            result = getattr(self, task)(**json.loads((self._scratch / "arguments.json").read_text()))
            if task != "rank":
                (self._scratch / "result.json").write_text(json.dumps(result))


def join(plan: Plan, folder: RunFolder) -> None:
    """Train in this process, which torchrun or srun started as a rank."""
    rank = int(os.environ["RANK"])
    log = folder.log_file(int(os.environ["GROUP_RANK"]))
    causes: list[str] = []

    def failed(error: BaseException) -> None:
        causes.append(describe(error, rank))
        if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun prints this in its closing summary
            from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

            if not Path(file).exists():
                ErrorHandler().record_exception(error)

    with _output_to(log) as terminal:
        try:
            ready = preflight(plan, terminal if rank == 0 else None, int(os.environ["WORLD_SIZE"]))
            if not ready.complete:
                _train(ready, terminal, failed)
        except Exception as error:
            failed(error)
            traceback.print_exc()
            where = "" if isinstance(error, MegaplugError) else f"The run failed; the traceback is in {log}.\n"
            raise MegaplugError(where + causes[0]) from error


def _train(ready: Ready, terminal: TextIO, failed: Callable[[BaseException], None], step: Step = None) -> None:
    from core_hooks.training.train import train

    train(ready, terminal, failed, step)


def _cores() -> int:
    asked = os.environ.get("MEGAPLUG_THREADS", "")
    return int(asked) if asked.isdecimal() else len(os.sched_getaffinity(0))


@contextlib.contextmanager
def _output_to(log: Path) -> Iterator[TextIO]:
    """Send both standard streams to `log`, and yield the standard error that the process had."""
    saved = {number: os.dup(number) for number in (1, 2)}
    with log.open("ab") as file:
        for number in saved:
            os.dup2(file.fileno(), number)
    try:
        with os.fdopen(saved[2], "w", buffering=1, closefd=False) as terminal:
            yield terminal
    finally:
        _flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which takes seconds with torch and can hang after a failure."""
    _flush()
    os._exit(status)


def main(task: str, scratch: str) -> None:
    die_with_parent()
    if task in ("fork", "rehearse"):  # a thread pool does not survive a fork; the ranks start their own
        os.environ["MEGAPLUG_THREADS"] = os.environ.get("OMP_NUM_THREADS", "")
        os.environ["OMP_NUM_THREADS"] = "1"
    terminal = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    Worker(Path(scratch), terminal)._do(task)
    if task != "rank":
        _exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
