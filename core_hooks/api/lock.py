"""The one kind of lock."""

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
    """Open `path` for appending, and hold it. Unless `wait`, raise `BlockingIOError` if another process does.

    The kernel lifts the lock when this process ends, however it ends.
    """
    with path.open("ab") as file:
        os.register_at_fork(after_in_child=file.raw.close)  # or a forked worker would hold it for longer
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            _warn_once(path.parent)
        yield file


@cache
def _warn_once(folder: Path) -> None:
    print(f"warning: {folder} takes no locks, so a second run there would not be refused.", file=sys.stderr)
