"""Run `megaplug` commands one after another for speed.py, with LoRA on random weights.

Each is a fork of this process, which imports Bridge once. It plans and packs its data while the one before it trains.
"""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mirror

from core_hooks.cli import main  # noqa: TID251
from core_hooks.launch.process import Forked  # noqa: TID251
from core_hooks.training.signals import exit_now  # noqa: TID251
from core_hooks.upstream.deferred_cuda import deferring_cuda  # noqa: TID251


class Command(NamedTuple):
    words: Sequence[str]
    ranks: int = 1
    """Above 1, it runs as the first of that many ranks, with mirror images for peers."""
    cap_gib: int | None = None
    """The allocator may take only this much."""


def import_bridge() -> None:
    # The recipes set this too, but only after the import, which is too late.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # Beside those segments, Megatron's own CUDA graphs insist on this.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    with contextlib.redirect_stdout(sys.stderr), deferring_cuda():
        mirror.wrap_collectives()
        import megatron.bridge.training.gpt_step
        import megatron.bridge.training.pretrain  # noqa: F401

        import core_hooks.training.train  # noqa: F401, TID251


class Waiting:
    """A command that has started, and stops short of the GPU until `go`."""

    def __init__(self, command: Command) -> None:
        self._gate, self._opener = os.pipe()
        self.process = Forked(lambda: self._run(command))

    def go(self) -> None:
        os.write(self._opener, b"1")

    def _run(self, command: Command) -> None:
        import torch
        from megatron.bridge.training import setup

        from core_hooks.training.compiles import Compiles  # noqa: TID251

        start_compiling = Compiles.start

        def start_in_turn(compiles: Compiles, stack: contextlib.ExitStack) -> None:
            os.read(self._gate, 1)
            if command.cap_gib:
                torch.cuda.set_per_process_memory_fraction(command.cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
            start_compiling(compiles, stack)

        Compiles.start = start_in_turn
        # LoRA needs a base checkpoint. Skipping its load leaves the random weights in place.
        setup._load_checkpoint_from_path = lambda **unused: None
        os.environ.update(RANK="0", WORLD_SIZE="1", GROUP_RANK="0")
        if command.ranks > 1:
            mirror.become_first_of(command.ranks)
        exit_now(main(list(command.words)))


def in_turn(commands: Sequence[Command]) -> Iterator[int]:
    """Yield each command's exit status."""
    import_bridge()
    started: deque[Waiting] = deque()
    for index in range(len(commands)):
        started.extend(map(Waiting, commands[index + len(started) : index + 2]))
        current = started.popleft()
        current.go()
        while (status := current.process.poll()) is None:
            time.sleep(0.1)
        yield status
