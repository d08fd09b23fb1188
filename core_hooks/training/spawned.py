"""Keep the processes that a rank spawns alive until it has saved.

Slurm and torchrun signal every process of a job. The writer of `checkpoint.async_save` exits on SIGTERM, and the
rank would then wait for it for ever. It is spawned, so what shields forked processes does not reach it.
"""

import contextlib
import os
import signal
import threading
from multiprocessing import context, resource_tracker
from typing import Any
from unittest import mock

from core_hooks.launch.signals import STOPPING


def shielding_spawns() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(context.SpawnContext, "Process", _Shielded)


class _Shielded(context.SpawnProcess):
    """Ends with the process that started it, or on that one's signal."""

    def start(self) -> None:
        self._starter = os.getpid()
        resource_tracker.ensure_running()  # now, since starting it unblocks these signals
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)  # the child inherits the mask
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        super().run()

    def _watch(self) -> None:
        while os.getppid() == self._starter:
            if (found := signal.sigtimedwait(STOPPING, 0.5)) and found.si_pid == self._starter:
                break
        os._exit(0)
