"""An exclusive lock on a file, for run folders and caches.

The filelock package does not fit here. It gives no open file to write to, and it raises where a network file system
refuses `flock` with ENOLCK or EOPNOTSUPP.
"""

import contextlib
import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool = False) -> Iterator[BinaryIO]:
    """Open `path` for appending, and lock it. Unless `wait`, raise `BlockingIOError` if another process has the lock.

    The OS releases the lock however this process ends. On a file system without locks, this warns and goes on.
    """
    with path.open("ab") as file:
        # A forked worker inherits the descriptor, and would keep the lock after this process has released it.
        os.register_at_fork(after_in_child=file.raw.close)
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            _warn_once(path.parent)
        try:
            yield file
        finally:
            _unlock(file)


def _unlock(file: BinaryIO) -> None:
    """Flush the file and release its lock.

    Closing the file is not enough. Another thread may have forked just after `open`, and that child keeps the lock.
    """
    if file.closed:
        return
    # A write that fails here fails again when the file is closed, and is reported then.
    with contextlib.suppress(OSError):
        file.flush()
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)


@cache
def _warn_once(folder: Path) -> None:
    print(f"warning: {folder} takes no locks, so a second run there would not be refused.", file=sys.stderr)
