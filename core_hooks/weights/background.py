"""Work on each tensor on another thread while the next is made, with a bound on the memory that waits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

type Job = Callable[[], object]
type Submit = Callable[[Job, int], None]
"""This takes a job, and the number of bytes that it holds until it is done."""

_MAX_BACKLOG_BYTES = 2**27
"""A longer backlog would only take fresh pages, since the thread is then the slower side."""

_BATCH_BYTES = 2**24
"""Jobs go to the thread in batches of this size, since waking it takes as long as the job of a small expert."""


@contextmanager
def in_background(*, computes: bool = False) -> Iterator[Submit]:
    """One thread does the jobs in order. A later submission or the block's end raises the first job's error.

    That error also replaces the block's own, which came later and may have the same cause.
    `computes` says that the jobs run torch's operations.
    """
    with new_pool(1) if computes else ThreadPoolExecutor(1) as thread:
        backlog = _Backlog(thread)
        try:
            yield backlog.submit
        except Exception:
            backlog.finish()
            raise
        backlog.finish()


def new_pool(threads: int) -> ThreadPoolExecutor:
    """Each job has one thread. Its operations are too short for torch to gain by splitting each of them.

    torch also makes that the default for threads that have not yet computed. So a training process must not call this.
    """
    import torch

    return ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))


class _Backlog:
    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._jobs: list[Job] = []
        self._job_bytes = 0
        self._batches: deque[tuple[Future[None], int]] = deque()

    def submit(self, job: Job, size: int) -> None:
        self._jobs.append(job)
        self._job_bytes += size
        if self._job_bytes >= _BATCH_BYTES:
            self._start_batch()

    def finish(self) -> None:
        self._start_batch()
        for batch, _ in self._batches:
            batch.result()

    def _start_batch(self) -> None:
        """Wait only for earlier batches, so that even the largest job runs while the next tensor is made."""
        batches = self._batches
        started = (self._thread.submit(_run_all, self._jobs), self._job_bytes)
        self._jobs, self._job_bytes = [], 0
        while batches and (batches[0][0].done() or sum(size for _, size in batches) > _MAX_BACKLOG_BYTES):
            batches[0][0].result()  # A batch that failed stays first, so `finish` raises the same error.
            batches.popleft()
        batches.append(started)


def _run_all(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job()
