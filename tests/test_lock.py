"""The lock that run folders, caches and compile jobs share."""

import os

import pytest

from core_hooks import file_lock


def test_it_is_released_though_a_fork_has_kept_its_descriptor(tmp_path):
    """A duplicate is what a child has if it was forked between `open` and the lock. It would wait for itself."""
    with file_lock(tmp_path / "lock") as file:
        inherited = os.dup(file.fileno())
        file.write(b"written under the lock")
        with pytest.raises(BlockingIOError), file_lock(tmp_path / "lock"):
            pass
    try:
        with file_lock(tmp_path / "lock"):
            assert (tmp_path / "lock").read_bytes() == b"written under the lock"
    finally:
        os.close(inherited)
