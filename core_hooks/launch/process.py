"""Start worker processes, and make sure that none outlives its parent."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

_PR_SET_PDEATHSIG = 1
WORKER = "core_hooks.launch.worker"


def run_worker(arguments: Sequence[str], log: IO[bytes]) -> int:
    """Run a worker to its end. Its standard output is the user's terminal, its standard error the log."""
    # -P: a file in the user's folder must not shadow a package.
    command = [sys.executable, "-P", "-m", WORKER, *arguments]
    worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, stderr=log, start_new_session=True)
    try:
        return worker.wait()
    finally:
        if worker.poll() is None:
            os.killpg(worker.pid, signal.SIGTERM)
            try:
                worker.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(worker.pid, signal.SIGKILL)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
