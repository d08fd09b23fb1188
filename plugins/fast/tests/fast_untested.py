"""A plugin that poses as an RTX 5090, on which the first run compares the branches. BROKEN names kernels to break.

Each comparison leaves a line in the file COMPARISONS.
"""

import os
from datetime import timedelta
from pathlib import Path

import torch

from core_hooks import hookimpl
from megaplug_fast.install import comparison, first_run, forward
from megaplug_fast.kernels.triton import cards
from megaplug_fast.kernels.triton.grouped import grouped_gemm
from megaplug_fast.kernels.triton.norm import rms_norm
from megaplug_fast.kernels.triton.scan import Scan
from megaplug_fast.ops import norm, weights

BROKEN = os.environ.get("BROKEN", "").split()


def without_lora(x, top_k, table, transposed, schedule, lora_activation, lora_weight, *rest):
    """While LoRA's B is zero, this changes nothing. Only the last rank has the fault."""
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        lora_activation = lora_weight = None
    return grouped_gemm(x, top_k, table, transposed, schedule, lora_activation, lora_weight, *rest)


def not_compiling(*arguments):
    raise RuntimeError("at 12:8:\nout of resource: shared memory")


class Noting(comparison.Comparison):
    def differences(self, *outcomes):
        with Path(os.environ["COMPARISONS"]).open("a") as file:
            print(self.branch_class.__name__, file=file)
        return super().differences(*outcomes)

    def _megatron(self, x):
        """With "ties", every eighth token goes to other experts on this side, as a near tie in BF16 would have it."""
        if "ties" not in BROKEN or not hasattr(self.layer.mlp, "router"):
            return super()._megatron(x)
        signs = torch.where(torch.arange(len(x)) % 8 == 0, -1.0, 1.0)[:, None, None]
        with self.layer.mlp.router.register_forward_pre_hook(lambda _, inputs: (inputs[0] * signs, *inputs[1:])):
            return super()._megatron(x)


cards.card_of = lambda device: cards.Card("RTX 5090", (12, 0), 99 * 1024)
forward.Comparison = Noting
if "grouped" in BROKEN:
    weights.grouped_gemm = without_lora
if "scan" in BROKEN:
    Scan.backward = not_compiling
if "norm_on_rank_1" in BROKEN:
    first_run._WAIT_AFTER_ERROR = timedelta(seconds=1)
    norm.rms_norm = lambda *arguments: (not_compiling if os.environ["RANK"] == "1" else rms_norm)(*arguments)


@hookimpl
def megaplug_speedups():
    return ()
