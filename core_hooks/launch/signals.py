"""SIGTERM and Ctrl-C: end at once while there is nothing to save, and after a checkpoint once there is."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from core_hooks.training.signals import Signals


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
