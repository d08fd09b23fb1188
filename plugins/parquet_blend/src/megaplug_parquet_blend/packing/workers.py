"""Map a function over a stream on all cores, in order, with a bounded amount in flight."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any

from core_hooks import MegaplugError

_function: Callable[[Any], Any]


def all_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map[T, R](function: Callable[[T], R], items: Iterator[T], workers: int) -> Generator[R, None, None]:
    first = list(islice(items, workers))
    items = chain(first, items)
    if len(first) < 2 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    # Forked workers inherit the loaded tokenizer, and need no `__main__` guard in the caller's script.
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (function,))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Arrow's idle threads.
                pending.append(pool.submit(_call, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise MegaplugError("A packing worker was killed, perhaps for memory. Try fewer --workers.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
