"""Train in this process, which torchrun or srun started as a rank."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from core_hooks.api.errors import MegaplugError
from core_hooks.launch.failures import describe, full_disk
from core_hooks.launch.process import die_with_parent, flush
from core_hooks.launch.signals import Signals, end_by
from core_hooks.plan import Plan
from core_hooks.runs.folder import RunFolder
from core_hooks.training.preflight import preflight


def join(plan: Plan, folder: RunFolder, *, leads: bool) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # a killed torchrun leaves its ranks running
        die_with_parent()
    with folder.locked() if leads else contextlib.nullcontext(), Signals().restoring():
        stopped_by = _train(plan, folder)
    if stopped_by:
        end_by(stopped_by)


def _train(plan: Plan, folder: RunFolder) -> int | None:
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
            if ready.complete:
                return None
            from core_hooks.training.train import train

            return train(ready, terminal, failed)
        except Exception as error:
            failed(error)
            with contextlib.suppress(OSError):
                traceback.print_exc()
            if isinstance(error, MegaplugError):
                raise MegaplugError(causes[0]) from error
            message = f"The run failed; the traceback is in {log}.\n{causes[0]}"
            raise MegaplugError(full_disk(folder.path) or message) from error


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
        flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)
