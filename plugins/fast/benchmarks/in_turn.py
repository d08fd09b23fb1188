"""`python in_turn.py RANKS GIB WORD...` is `megaplug WORD...` for speed.py, with LoRA on random weights.

It waits for a line of input before it uses the GPU, so that it can import Bridge and plan while another job trains.
Unless GIB is 0, the allocator may take only that much.
"""

import contextlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from mirror import become_first_of


def after_a_line(function: Callable[..., None], cap_gib: int) -> Callable[..., None]:
    def wait_and_call(*arguments: Any) -> None:
        if not sys.stdin.readline():
            os._exit(1)
        if cap_gib:
            torch.cuda.set_per_process_memory_fraction(cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
        function(*arguments)

    return wait_and_call


if __name__ == "__main__":
    os.environ.update(RANK="0", WORLD_SIZE="1", GROUP_RANK="0")
    # The recipes set this too, but only after the import below, which is too late.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    ranks, cap_gib = map(int, sys.argv[1:3])
    if ranks > 1:
        become_first_of(ranks)
    with contextlib.redirect_stdout(sys.stderr):
        import megatron.bridge.training.gpt_step
        import megatron.bridge.training.pretrain  # noqa: F401
        from megatron.bridge.training import setup

        from core_hooks.training.compiles import Compiles  # noqa: TID251
    # LoRA needs a base checkpoint. Skipping its load leaves the random weights in place.
    setup._load_checkpoint_from_path = lambda **unused: None
    Compiles.start = after_a_line(Compiles.start, cap_gib)
    del sys.argv[1:3]
    runpy.run_module("core_hooks", run_name="__main__")
