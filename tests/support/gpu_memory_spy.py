"""A plugin whose speedups count collectives, fail, or revise the estimate, and whose callback watches the allocator."""

import json
import os
from dataclasses import replace
from pathlib import Path

from core_hooks import Callback, CallbackProvider, Speedup, hookimpl


def count_collectives(step):
    """Writes how many collectives each group had run as each micro-batch's forward pass ended."""
    from torch.distributed.distributed_c10d import _world

    counts = []

    def describe(group):
        return group.group_desc, group._get_sequence_number_for_group(), group.size()

    def counting(*arguments):
        result = step(*arguments)
        counts.append({group.group_name: describe(group) for group in _world.pg_map})
        Path(os.environ["SPY_OUT"], f"{os.environ['RANK']}.json").write_text(json.dumps(counts))
        return result

    return counting


def run_out(step):
    def failing(*arguments):
        raise RuntimeError(os.environ["SPY_ERROR"])

    return failing


def hoard(machine, config, footprint):
    return replace(footprint, kept={**footprint.kept, "hoard": 2**14}) if footprint.part == "mlp" else footprint


@hookimpl
def megaplug_speedups():
    yield Speedup(name="count_collectives", wrap_step=count_collectives)
    yield Speedup(name="run_out", wrap_step=run_out)
    yield Speedup(name="hoard", memory=hoard)
    yield Speedup(name="forgetful", memory=lambda machine, config, footprint: None)
    yield Speedup(name="negative", memory=lambda machine, config, footprint: replace(footprint, kept={"all": -1}))


class Segments(Callback):
    def on_step(self, run):
        import torch

        segments = torch.cuda.memory_snapshot()
        run.log(expandable=sum(each["is_expandable"] for each in segments) / len(segments))
        free, total = torch.cuda.mem_get_info()
        run.log(outside_gib=(total - free - torch.cuda.memory_reserved()) / 2**30)


@hookimpl
def megaplug_callbacks():
    yield CallbackProvider(name="segments", build=Segments)
