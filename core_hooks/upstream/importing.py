"""Import Bridge through a platform."""

import gc
import os
from collections.abc import Callable

from core_hooks.upstream.code_caches import use_own_code_caches
from core_hooks.upstream.pickles import restrict_checkpoint_objects
from core_hooks.upstream.seams import check


def import_after(activate: Callable[[], None]) -> None:
    """Activate the platform, and then import Bridge and check its seams.

    The garbage collector is off meanwhile, since it would walk the growing heap again and again and find little.
    """
    use_own_code_caches()
    # torch then asks Linux for huge pages. When weights are converted, faulting in small ones takes most of the time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        activate()
        check()
        restrict_checkpoint_objects()
    finally:
        if was_collecting:
            gc.enable()
