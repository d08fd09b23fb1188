"""Watch for stuck ranks from a thread in each rank, and end a run that can no longer go on."""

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
from core_hooks.training.events import Events
from core_hooks.training.saver import Saver
from core_hooks.training.signals import exit_now

TICK = 1.0
"""A tick lasts this many seconds. Time is counted in ticks, so it stands still while a whole job is suspended."""

_REPORT_TICKS = 10
"""A rank whose step is overdue writes its status at this interval."""

_STOPPED_TICKS = 20
"""The run ends once a rank's process has been stopped for this long."""

_SIGNALLED_TICKS = 40
"""A run that should save on a signal ends without saving once a rank has been stuck for this long."""

_WARNING_TICKS = 120
"""The user is warned once a rank has been stuck for this long."""

_TORCH_FOLDER = str(Path(torch.__file__).parent) + os.sep

type _Stack = list[tuple[str, int, str]]
"""Each frame has its file, line and function. The innermost comes first."""


class StuckRankError(MegaplugError):
    pass


class Watchdog(Callback):
    """A rank that is only slow is never ended here: that is for `dist.distributed_timeout_minutes` to decide."""

    def __init__(
        self, folder: Path, saver: Saver, events: Events, terminal: TextIO, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._rank = int(os.environ["RANK"])
        self._saver = saver
        self._events = events
        self._terminal = terminal
        self._on_failure = on_failure
        self._stalls = Stalls(folder, int(os.environ["WORLD_SIZE"]))
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._local_pids: dict[int, int] = {}
        """This maps each rank of this node to its process."""

        self._stopped_ticks: dict[int, int] = {}
        self._ticks_since_step = 0
        self._stalled_ticks = 0
        """The main thread's stack has not changed for this long."""

        self._last_stack: _Stack = []
        self._has_reported = False
        self._has_warned = False

    def start(self) -> None:
        """Every rank calls this once the process group exists."""
        own_node = socket.gethostname()
        processes = gather((own_node, os.getpid()))
        self._local_pids = {rank: pid for rank, (node, pid) in enumerate(processes) if node == own_node}
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        # After a failure the status stays, because the other ranks still read it.
        if self._has_reported and sys.exception() is None:
            self._stalls.clear(self._rank)

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._ticks_since_step = 0

    on_eval_step_end = on_test_step_end = on_train_step_end

    def stuck(self) -> Stuck | None:
        """Return the stuck ranks, once every rank that is alive has had the time to write its status."""
        return self._stalls.stuck() if self._ticks_since_step > 2 * _REPORT_TICKS else None

    def _watch(self) -> None:
        while not self._done.wait(TICK):
            self._ticks_since_step += 1
            with contextlib.suppress(OSError):  # The main thread reports a full disk.
                self._end_if_a_rank_is_stopped()
                self._update_status()
                if self._ticks_since_step % _REPORT_TICKS == 0 and self._stalled_ticks >= _REPORT_TICKS:
                    self._end_if_unable_to_save()
                    self._warn_if_stuck()

    def _end_if_a_rank_is_stopped(self) -> None:
        for rank, pid in self._local_pids.items():
            ticks = self._stopped_ticks.get(rank, 0) + 1 if _is_stopped(pid) else 0
            self._stopped_ticks[rank] = ticks
            if min(ticks, self._ticks_since_step) >= _STOPPED_TICKS:
                self._end_run(
                    f"Rank {rank} is stuck: its process, {pid} on {socket.gethostname()}, is stopped, as by "
                    f"SIGSTOP, and the others waited {_STOPPED_TICKS} seconds for it."
                )

    def _update_status(self) -> None:
        if self._ticks_since_step < _REPORT_TICKS:
            if self._has_reported:
                self._stalls.clear(self._rank)
            self._has_reported = False
            self._has_warned = False
            self._stalled_ticks = 0
            return
        stack = _main_thread_stack()
        is_stalled = stack == self._last_stack and not self._events.is_generating
        self._stalled_ticks = self._stalled_ticks + 1 if is_stalled else 0
        self._last_stack = stack
        if self._ticks_since_step % _REPORT_TICKS == 0:
            self._has_reported = True
            status = Status(_describe_place(stack), self._stalled_ticks, upstream.collective_counts())
            self._stalls.write(self._rank, status)

    def _end_if_unable_to_save(self) -> None:
        if not self._saver.signals.received or self._saver.is_saving:
            return
        stuck = self.stuck()
        if stuck and min(stuck.stalled_seconds, self._stalled_ticks) >= _SIGNALLED_TICKS:
            self._end_run(f"{stuck.text} So the run could not save on the signal.")

    def _warn_if_stuck(self) -> None:
        """Only ranks 0 and 1 read every rank's status. Rank 1 warns of a silent rank, since that may be rank 0."""
        if self._rank > 1 or self._stalled_ticks < _WARNING_TICKS or self._has_warned or self._saver.is_saving:
            return
        stuck = self.stuck()
        if not stuck or stuck.stalled_seconds < _WARNING_TICKS:
            return
        self._has_warned = True
        is_silent = stuck.stalled_seconds == float("inf")
        if self._rank == 0 or is_silent:
            print(f"\nwarning: no step has ended for {self._ticks_since_step} s. {stuck.text}", file=self._terminal)

    def _end_run(self, cause: str) -> None:
        try:
            self._on_failure(StuckRankError(f"{cause} {RESUME}"))
        finally:
            exit_now(1)


def _is_stopped(pid: int) -> bool:
    """A process that a debugger has stopped is in state "t", not "T", and is left alone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False


def _main_thread_stack() -> _Stack:
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(innermost)]


def _describe_place(stack: _Stack) -> str:
    """Name the innermost call that is not inside torch."""
    file, line, function = next((frame for frame in stack if not frame[0].startswith(_TORCH_FOLDER)), stack[0])
    return f"{function} ({Path(file).name}:{line})"
