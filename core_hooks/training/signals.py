"""SIGTERM and Ctrl-C in a rank, which saves before it ends.

Slurm and torchrun signal every process of a job. The data loader's workers and the writer of `checkpoint.async_save`
would exit on that, and the rank needs them until it has saved.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing import context, resource_tracker
from typing import Any, NoReturn
from unittest import mock

STOPPING = (signal.SIGTERM, signal.SIGINT)


class Signals:
    """Notes the stopping signals that arrive, instead of acting on them."""

    def __init__(self) -> None:
        self.received: list[int] = []

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOPPING:
                signal.signal(number, self._note)
                signal.siginterrupt(number, False)  # native code does not expect an interrupted call

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Put the present handlers back afterwards."""
        previous = {number: signal.getsignal(number) for number in STOPPING}
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread():
                for number, handler in previous.items():
                    signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: Any) -> None:
        self.received.append(number)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # the log's disk may be full
            stream.flush()


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which takes seconds with torch and can hang after a failure."""
    flush()
    os._exit(status)


def shield_forks() -> None:
    """For the data loader's workers."""
    rank = os.getpid()

    def shield() -> None:
        if os.getppid() == rank:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
            threading.Thread(target=_end_with, args=(rank,), daemon=True).start()

    os.register_at_fork(after_in_child=shield)


def shielding_spawns() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(context.SpawnContext, "Process", _Shielded)


class _Shielded(context.SpawnProcess):
    def start(self) -> None:
        self._starter = os.getpid()
        resource_tracker.ensure_running()  # now, since starting it unblocks these signals
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)  # the child inherits the mask
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(self) -> None:
        threading.Thread(target=_end_with, args=(self._starter,), daemon=True).start()
        super().run()


def _end_with(rank: int) -> None:
    """End this process when its parent `rank` does, or on that one's signal alone."""
    while os.getppid() == rank:
        if (found := signal.sigtimedwait(STOPPING, 0.5)) and found.si_pid == rank:
            break
    os._exit(0)
