"""The CPU platform, declared as a GPU one, so that its ranks are started as those on GPUs are."""

import megaplug_cpu
from core_hooks import Platform, hookimpl


@hookimpl
def megaplug_platforms():
    yield Platform(
        name="as_gpu",
        device="cuda",
        activate=megaplug_cpu.activate,
        adapt=megaplug_cpu.adapt,
        candidates={"attention.softmax": ("reference",)},
    )
