"""Whether a config can run: its parallel layout, and its memory per GPU.

Both only read Bridge's config, and import no torch or Megatron.
"""

from core_hooks.check.layout.problems import layout_problems
from core_hooks.check.memory.estimate import estimate_memory

__all__ = ["estimate_memory", "layout_problems"]
