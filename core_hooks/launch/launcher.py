"""The process that the user started: it imports no torch, starts workers and reports how they ended."""

import contextlib
import json
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from core_hooks.api.errors import MegaplugError
from core_hooks.config.components import choose_platform
from core_hooks.launch import process
from core_hooks.launch.failures import Failures, describe_exit
from core_hooks.launch.ranks import outside_rank
from core_hooks.plan import Plan
from core_hooks.runs.folder import RunFolder
from core_hooks.stack.probe import this_machine
from core_hooks.stack.requirements import require_stack


@dataclass(frozen=True)
class _Job:
    scratch: Path
    log: IO[bytes]
    log_name: Path | None

    def do(self, task: str, **arguments: Any) -> Any:
        """Run one of the worker's tasks, and return its result."""
        (self.scratch / "arguments.json").write_text(json.dumps(arguments))
        status = process.run_worker([task, str(self.scratch)], self.log)
        if status == 0:
            return json.loads((self.scratch / "result.json").read_text())
        message, unexpected = Failures(self.scratch).first() or (describe_exit("The worker", status), True)
        if not unexpected:
            raise MegaplugError(message)
        if self.log_name:
            raise MegaplugError(f"The run failed; the traceback is in {self.log_name}.\n{message}")
        self.log.seek(0)
        raise MegaplugError("\n".join([*self.log.read().decode(errors="replace").splitlines()[-25:], message]))


@contextlib.contextmanager
def _job(plan: Plan, log_name: Path | None) -> Iterator[_Job]:
    with tempfile.TemporaryDirectory(prefix="megaplug-") as scratch:
        Path(scratch, "plan.json").write_text(plan.to_json())
        with (log_name or Path(scratch, "log")).open("a+b") as log, _terminate_as_interrupt():
            yield _Job(Path(scratch), log, log_name)


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def ask_worker(plan: Plan, task: str, **arguments: Any) -> Any:
    """For the verbs that need Bridge but train nothing. Importing it here would patch the caller's torch."""
    require_stack()
    with _job(plan, None) as job:
        return job.do(task, **arguments)


def launch(plan: Plan) -> None:
    """Train: start the ranks, or be one of those that torchrun or srun started."""
    assert plan.out is not None
    require_stack()
    platform = choose_platform(plan, this_machine()).record
    folder = RunFolder(Path(plan.out))
    variables = outside_rank()
    if variables and plan.nproc not in (None, int(variables["WORLD_SIZE"])):
        raise MegaplugError(
            f"--nproc {plan.nproc} would not hold: the launcher started {variables['WORLD_SIZE']} ranks. Drop it."
        )
    folder.create()
    if variables:
        from core_hooks.launch.worker import join

        os.environ.update(variables)
        with folder.locked() if variables["RANK"] == "0" else contextlib.nullcontext():
            join(plan, folder)
        return
    with folder.locked(), _job(plan, folder.log_file()) as job:
        if platform.device == "cpu":
            job.do("fork")
        elif job.do("preflight"):  # in a process of its own, which gives its GPU memory back
            job.do("torchrun")
