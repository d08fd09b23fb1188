"""SIGTERM and Ctrl-C: end at once while there is nothing to save, and after a checkpoint once there is."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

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


def end_by(number: int) -> NoReturn:
    """Give the caller what it expects of that signal: a script must not go on as if the run had finished."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class Relay(Signals):
    """The launcher's side. A rank that can save leaves a file named after its process in `folder`."""

    def __init__(self, folder: Path, *, saves: bool) -> None:
        super().__init__()
        self._folder, self._saves, self._passed_on = folder, saves, False

    @staticmethod
    def enrol(folder: Path) -> None:
        (folder / f"{os.getpid()}.training").touch()

    def tick(self) -> None:
        if signal.SIGINT in self.received[1:]:
            end_by(signal.SIGINT)
        if not self.received or self._passed_on:
            return
        ranks = [int(file.stem) for file in self._folder.glob("*.training")]
        if not (ranks and self._saves):
            end_by(self.received[0])
        self._passed_on = True
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank, signal.SIGTERM)
                os.kill(rank, signal.SIGCONT)  # a stopped rank can save too
        print("\nStopping after this step and a checkpoint. Ctrl-C now stops without one.", file=sys.stderr)


def shield_forks() -> None:
    """Let the data loader's workers end with this rank, and only on its word.

    torchrun and Slurm signal them along with the rank, which needs them until it has saved.
    """
    rank = os.getpid()

    def watch() -> None:
        while os.getppid() == rank:
            if (found := signal.sigtimedwait(STOPPING, 0.5)) and found.si_pid == rank:
                break
        os._exit(0)

    def shield() -> None:
        if os.getppid() == rank:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
            threading.Thread(target=watch, daemon=True).start()

    os.register_at_fork(after_in_child=shield)
