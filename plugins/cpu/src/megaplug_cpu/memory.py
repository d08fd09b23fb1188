"""Refuse a model that cannot fit, before the kernel kills its ranks without a word."""

import os
from pathlib import Path

from core_hooks import Config
from megaplug_cpu.fields import read

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def too_large(config: Config, count: int) -> str | None:
    """The estimate is a lower bound: one copy of the model over all ranks, and no activations but the logits."""
    # In FP32: the weight, and where it is trained, its gradient and Adam's two moments.
    state = count * (4 if config.peft else 16)
    tokens = (read(config, "model.seq_length") or 0) * (config.train.micro_batch_size or 1)
    logits = 4 * tokens * (read(config, "model.vocab_size") or 0)
    needed, present = (state + logits) * _share_of_ranks() / 2**30, total_bytes() / 2**30
    if needed > present:
        return (
            f"On a CPU this model (about {count / 1e9:.1f}B parameters, {tokens:,} tokens in a micro-batch) needs "
            f"more than {needed:.0f} GiB of memory, and this machine has {present:.0f} GiB. Run it on a GPU, or "
            "choose a smaller model or a shorter sequence; `megaplug list recipes` shows the recipes made for a CPU."
        )
    return None


def total_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def _share_of_ranks() -> float:
    """torchrun may spread the ranks over several machines."""
    here, everywhere = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    return int(here) / int(everywhere) if here and everywhere else 1.0
