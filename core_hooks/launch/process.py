"""Start worker processes, wait for them, and make sure that none outlives its parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Protocol

from core_hooks.training.signals import exit_now, flush

_PR_SET_PDEATHSIG = 1
_PARENT = "MEGAPLUG_PARENT"
_SECONDS_TO_FOLLOW = 2
"""After one process fails: how long the others get to report, before they are killed."""


class Child(Protocol):
    pid: int

    def poll(self) -> int | None: ...


class Forked:
    """Runs `function` in a copy of this process."""

    def __init__(self, function: Callable[[], object]) -> None:
        flush()
        parent = os.getpid()
        self._status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                die_with_parent(parent)
                function()
                status = 0
            except BaseException:  # noqa: BLE001 - the copy must never return into its parent's code
                traceback.print_exc()
            finally:
                exit_now(status)

    def poll(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status


def start_worker(arguments: Sequence[str], log: IO[bytes], variables: Mapping[str, str]) -> Child:
    """Its standard output is the user's terminal and its standard error the log. Ctrl-C does not reach it."""
    # -P: a file in the user's folder must not shadow a package.
    command = [sys.executable, "-P", "-m", "core_hooks.launch.worker", *arguments]
    environment = {**os.environ, **variables, _PARENT: str(os.getpid())}
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=2, stderr=log, env=environment, start_new_session=True
    )


def first_failure(children: Sequence[Child], tick: Callable[[], None] = lambda: None) -> tuple[int, int] | None:
    """Wait for all, or for one to fail: then give its index and status. However this ends, none is left."""
    failure, deadline = None, float("inf")
    try:
        while time.monotonic() < deadline:
            statuses = [child.poll() for child in children]
            if not failure and (failed := [(index, status) for index, status in enumerate(statuses) if status]):
                # A death by signal is the cause of the errors beside it.
                failure, deadline = min(failed, key=lambda each: each[1]), time.monotonic() + _SECONDS_TO_FOLLOW
            if None not in statuses:
                break
            tick()
            time.sleep(0.02)
        return failure
    finally:
        _kill([child for child in children if child.poll() is None])


def _kill(children: Sequence[Child]) -> None:
    for child in children:
        (os.killpg if os.getpgid(child.pid) == child.pid else os.kill)(child.pid, signal.SIGKILL)
    while any(child.poll() is None for child in children):
        time.sleep(0.01)


def die_with_parent(parent: int | None = None) -> None:
    """`parent` is the process that started this one, which may be gone already."""
    parent = parent or int(os.environ.pop(_PARENT, os.getppid()))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
