"""A plugin that writes to $STACKS, for each stack of gpt-oss's experts that Bridge reads, how many it holds already."""

import os
from pathlib import Path

from core_hooks import Speedup, hookimpl


def watch(config):
    from megatron.bridge.models.gpt_oss.gpt_oss_bridge import GPTOSSBridge
    from torch.multiprocessing.reductions import StorageWeakRef

    original = GPTOSSBridge.maybe_modify_loaded_hf_weight
    stacks = []

    def counted(*arguments):
        weight = original(*arguments)
        if getattr(weight, "ndim", 0) == 3:
            with Path(os.environ["STACKS"]).open("a") as file:
                print(sum(not each.expired() for each in stacks), file=file)
            stacks.append(StorageWeakRef(weight.untyped_storage()))
        return weight

    if original.__name__ != "counted":
        GPTOSSBridge.maybe_modify_loaded_hf_weight = counted


@hookimpl
def megaplug_speedups():
    yield Speedup(name="watch", configure=watch)
