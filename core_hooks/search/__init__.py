"""Find the layouts and speedups with which a job fits its GPUs. This imports Bridge, so call it in a worker process."""

from core_hooks.search.find import Layout, Search, find_layouts
from core_hooks.search.lengths import Measured
from core_hooks.search.nearest import with_nearest_layout

__all__ = ["Layout", "Measured", "Search", "find_layouts", "with_nearest_layout"]
