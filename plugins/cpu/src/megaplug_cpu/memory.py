"""Refuse a model that cannot fit, before the kernel kills its ranks without a word."""

import os
from pathlib import Path
from typing import Any

from core_hooks import MegaplugError
from megaplug_cpu.fields import read

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def check(config: Any) -> None:
    """The estimate is a lower bound: one copy of the model over all ranks, and no activations but the logits."""
    count = parameters(config.model)
    # In FP32: the weight, and where it is trained, its gradient and Adam's two moments.
    state = count * (4 if config.peft else 16)
    tokens = (read(config, "model.seq_length") or 0) * (config.train.micro_batch_size or 1)
    logits = 4 * tokens * (read(config, "model.vocab_size") or 0)
    needed, present = (state + logits) * _share_of_ranks() / 2**30, total_bytes() / 2**30
    if needed > present:
        raise MegaplugError(
            f"On a CPU this model (about {count / 1e9:.1f}B parameters, {tokens:,} tokens in a micro-batch) needs "
            f"more than {needed:.0f} GiB of memory, and this machine has {present:.0f} GiB. Run it on a GPU, or "
            "choose a smaller model or a shorter sequence; `megaplug list recipes` shows the recipes made for a CPU."
        )


def total_bytes() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def parameters(model: Any) -> int:
    """Count the large matrices of a language model, in any of Bridge's model configs."""

    def size(name: str) -> int:
        return read(model, name) or 0

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head = size("kv_channels") or hidden // max(heads, 1)
    projections = 3 if read(model, "gated_linear_unit") else 2
    dense = size("ffn_hidden_size") or 4 * hidden
    routed = size("num_moe_experts") * (size("moe_ffn_hidden_size") or dense) * (size("moe_latent_size") or hidden)
    keys, values = (size(f"linear_num_{kind}_heads") * size(f"linear_{kind}_head_dim") for kind in ("key", "value"))
    by_symbol = {
        "*": 0 if read(model, "multi_latent_attention") else 2 * hidden * head * (heads + size("num_query_groups")),
        "G": hidden * (2 * keys + 3 * values),
        "M": 3 * hidden * (size("mamba_num_heads") * size("mamba_head_dim") or 2 * hidden),
        "-": projections * hidden * dense,
        "E": projections * (routed + hidden * size("moe_shared_expert_intermediate_size")),
    }
    embeddings = size("vocab_size") * hidden * (1 if read(model, "share_embeddings_and_output_weights") else 2)
    return embeddings + sum(by_symbol.get(symbol, 0) for symbol in _pattern(model))


def _pattern(model: Any) -> str:
    """The layers in the symbols of Core's hybrid models."""
    if pattern := read(model, "hybrid_layer_pattern") or read(model, "hybrid_override_pattern"):
        return pattern
    layers = read(model, "num_layers") or 0
    if not read(model, "num_moe_experts"):
        return "*-" * layers
    every = read(model, "moe_layer_freq") or 1
    sparse = [index % every == 0 for index in range(layers)] if isinstance(every, int) else every
    return "".join("*E" if has_experts else "*-" for has_experts in sparse)


def _share_of_ranks() -> float:
    """torchrun may spread the ranks over several machines."""
    here, everywhere = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    return int(here) / int(everywhere) if here and everywhere else 1.0
