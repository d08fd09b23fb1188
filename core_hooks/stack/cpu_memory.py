"""Find how much CPU memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""Version 2 of cgroups has one hierarchy, without a name. In version 1, memory has its own."""


def cpu_memory_bytes() -> int:
    """Return the machine's memory, or the limit of the container or Slurm job if that is lower."""
    limits = [file.read_text().strip() for file in _limit_files() if os.access(file, os.R_OK)]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def _limit_files() -> Iterator[Path]:
    """A limit holds for all groups below it. A container may see its own group as the root."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in lines:
        _, hierarchy, path = line.split(":", 2)
        if hierarchy in _LIMIT_FILES:
            group = Path(path).relative_to("/")
            for folder in (group, *group.parents):
                yield _CGROUP_ROOT / hierarchy / folder / _LIMIT_FILES[hierarchy]
