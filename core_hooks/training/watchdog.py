"""A thread in each rank, which names a rank that is stuck and ends a run that can no longer go on."""

import contextlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import torch
from megatron.bridge.training.callbacks import Callback, CallbackContext

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.runs.stalls import RESUME, Stalls, Status, Stuck
from core_hooks.training.collectives import gather
from core_hooks.training.saver import Saver
from core_hooks.training.signals import exit_now

TICK = 1.0
"""Seconds. Time is counted in ticks, so a job that was suspended as a whole has waited for nobody."""

_REPORT_EVERY, _STOPPED_LIMIT, _SIGNALLED_LIMIT, _WARN_AFTER = 10, 20, 40, 120
_TORCH = str(Path(torch.__file__).parent) + os.sep


class StuckRankError(MegaplugError):
    pass


class Watchdog(Callback):
    """A rank that is only slow is never ended here: that is for `dist.distributed_timeout_minutes` to decide."""

    def __init__(self, folder: Path, saver: Saver, terminal: TextIO, failed: Callable[[BaseException], None]) -> None:
        self._rank, self._saver, self._terminal, self._failed = int(os.environ["RANK"]), saver, terminal, failed
        self._stalls = Stalls(folder, int(os.environ["WORLD_SIZE"]))
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._neighbours: dict[int, int] = {}
        self._stopped: dict[int, int] = {}
        self._idle = self._still = 0
        self._stack: list[tuple[str, int, str]] = []
        self._reported = self._warned = False

    def start(self) -> None:
        """Once the ranks have met."""
        everyone = gather(((host := socket.gethostname()), os.getpid()))
        self._neighbours = {rank: process for rank, (where, process) in enumerate(everyone) if where == host}
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._reported and sys.exception() is None:  # after a failure, the other ranks still read it
            self._stalls.clear(self._rank)

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._idle = 0

    on_eval_step_end = on_test_step_end = on_train_step_end

    def stuck(self) -> Stuck | None:
        return self._stalls.stuck() if self._idle > 2 * _REPORT_EVERY else None

    def _watch(self) -> None:
        while not self._done.wait(TICK):
            self._idle += 1
            with contextlib.suppress(OSError):  # a full disk has its own message
                self._look_for_stopped()
                self._report()
                self._judge()

    def _look_for_stopped(self) -> None:
        for rank, process in self._neighbours.items():
            self._stopped[rank] = self._stopped.get(rank, 0) + 1 if _is_stopped(process) else 0
            if min(self._stopped[rank], self._idle) >= _STOPPED_LIMIT:
                self._end(
                    f"Rank {rank} is stuck: its process, {process} on {socket.gethostname()}, is stopped, as by "
                    f"SIGSTOP, and the others waited {_STOPPED_LIMIT} seconds for it."
                )

    def _report(self) -> None:
        if self._idle < _REPORT_EVERY:
            if self._reported:
                self._stalls.clear(self._rank)
            self._reported, self._warned, self._still = False, False, 0
            return
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
        self._still, self._stack = self._still + 1 if stack == self._stack else 0, stack
        if self._idle % _REPORT_EVERY == 0:
            self._reported = True
            self._stalls.write(self._rank, Status(_place(stack), self._still, upstream.collectives_entered()))

    def _judge(self) -> None:
        if self._idle % _REPORT_EVERY or self._still < _REPORT_EVERY:
            return
        must_end = self._saver.signals.received and not self._saver.is_saving
        if must_end and (stuck := self.stuck()) and min(stuck.still, self._still) >= _SIGNALLED_LIMIT:
            self._end(f"{stuck.text} So the run could not save on the signal.")
        # Only two ranks read every file. The second speaks when the first is the stuck one.
        may_warn = self._rank < 2 and self._still >= _WARN_AFTER and not (self._warned or self._saver.is_saving)
        if may_warn and (stuck := self.stuck()) and stuck.still >= _WARN_AFTER:
            self._warned = True
            if self._rank == 0 or stuck.still == float("inf"):
                print(f"\nwarning: no step has ended for {self._idle} s. {stuck.text}", file=self._terminal)

    def _end(self, cause: str) -> None:
        try:
            self._failed(StuckRankError(f"{cause} {RESUME}"))
        finally:
            exit_now(1)


def _is_stopped(process: int) -> bool:
    """A debugger's stop has another letter, and is left alone."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False


def _place(stack: list[tuple[str, int, str]]) -> str:
    """The innermost call that is not torch's."""
    file, line, name = next((frame for frame in stack if not frame[0].startswith(_TORCH)), stack[0])
    return f"{name} ({Path(file).name}:{line})"
