"""A plugin for speed.py: after LADDER_AFTER stock steps, turn on one more speedup every few steps."""

import json
import os
from pathlib import Path

from core_hooks import Speedup, hookimpl

STEPS_A_RUNG = 4
FIRST = ("host_batch", "fused_experts", "fused_gdn", "fused_mamba", "fused_attention", "fused_mlp")
"""These stop the GPU waiting for the host. Until then, making its kernels faster would not show."""
OPTIMIZER = []


class Ladder:
    def __init__(self, step):
        self.step, self.waiting, self.last, self.report = step, None, None, {"rungs": []}

    def __call__(self, state, batches, model, *rest):
        since = state.train_state.step - int(os.environ["LADDER_AFTER"])
        if since >= 0 and since % STEPS_A_RUNG == 0 and since != self.last:
            self.last = since
            self.climb(state.cfg, model)
        return self.step(state, batches, model, *rest)

    def climb(self, config, model):
        import torch
        from megatron.core.utils import unwrap_model

        from core_hooks.stack.probe import this_machine
        from megaplug_fast.plugin import megaplug_speedups

        if self.waiting is None:
            self.report["stock_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            self.waiting = [each for each in megaplug_speedups() if not each.unavailable(this_machine(), config)]
            self.waiting.sort(key=lambda each: (*FIRST, each.name).index(each.name))
        if self.waiting:
            speedup = self.waiting.pop(0)
            speedup.install(unwrap_model(model))
            speedup.install_optimizer(*OPTIMIZER)
            self.step = speedup.wrap_step(self.step) if speedup.wrap_step else self.step
            self.report["rungs"].append(speedup.name)
        Path(os.environ["LADDER_OUT"] + ".json").write_text(json.dumps(self.report))


@hookimpl
def megaplug_speedups():
    yield Speedup(name="ladder", wrap_step=Ladder, install_optimizer=OPTIMIZER.append)
