"""Refuse a model that cannot fit, before the operating system kills its ranks with no message."""

import os

from core_hooks import Config, cpu_memory_bytes
from megaplug_cpu.fields import read


def too_large(config: Config, parameter_count: int) -> str | None:
    """Say why the model cannot fit this machine's memory, or return None if it may.

    The estimate is a lower bound: one copy of the model over all ranks, and no activations but the logits.
    """
    # A frozen weight takes one FP32 value. A trained one adds its gradient and Adam's two moments.
    state_bytes = parameter_count * (4 if config.peft else 16)
    tokens = (read(config, "model.seq_length") or 0) * (config.train.micro_batch_size or 1)
    logit_bytes = 4 * tokens * (read(config, "model.vocab_size") or 0)
    needed_gib = (state_bytes + logit_bytes) * _local_fraction_of_ranks() / 2**30
    total_gib = cpu_memory_bytes() / 2**30
    if needed_gib > total_gib:
        return (
            f"On a CPU this model (about {parameter_count / 1e9:.1f}B parameters, {tokens:,} tokens in a micro-batch) "
            f"needs more than {needed_gib:.0f} GiB of memory, and this machine has {total_gib:.0f} GiB. "
            "Run it on a GPU, or choose a smaller model or a shorter sequence; "
            "`megaplug list recipes` shows the recipes made for a CPU."
        )
    return None


def _local_fraction_of_ranks() -> float:
    """Return the fraction of the ranks that run on this machine, since torchrun may spread them over several."""
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    world_size = os.environ.get("WORLD_SIZE")
    return int(local_size) / int(world_size) if local_size and world_size else 1.0
