"""A plugin with the awkward cases of test_same_training.py."""

import copy
from dataclasses import replace
from itertools import count

from core_hooks import Dispatcher, Speedup, hookimpl

chunks = []


def small_chunks(chunk):
    from megaplug_fast.ops import output_head

    output_head.CHUNK_BYTES = 20_000


def unsupervise_one_rank(chunk):
    def clear(module, arguments, options):
        if chunk.pg_collection.cp.rank() == 1:
            options["loss_mask"].zero_()

    chunk.register_forward_pre_hook(clear, with_kwargs=True)


def doubled(step):
    def twice(*arguments):
        losses, loss = step(*arguments)
        return 2 * losses, loss

    return twice


def spoil_a_gradient(chunk):
    """From the second step on. The loss stays finite, and so do the other rank's gradients."""
    passes = count()

    def spoil(module, arguments):
        if next(passes) and chunk.pg_collection.dp.rank() == 1:
            module.weight.main_grad[0] = float("inf")

    chunk.decoder.final_norm.register_forward_pre_hook(spoil)


def copy_config(chunk):
    """As for Qwen3.5 in BF16, where the wrappers have one config and the chunk a copy."""
    chunks.append((chunk, copy.copy(chunk.config)))


def swap_configs(optimizer):
    for chunk, early in chunks:
        chunk.config = early


@hookimpl
def megaplug_speedups():
    yield Speedup(name="two_configs", install=copy_config, install_optimizer=swap_configs)
    yield Speedup(name="small_chunks", install=small_chunks)
    yield Speedup(name="spoiled", install=spoil_a_gradient)
    yield Speedup(name="doubled", wrap_step=doubled)


@hookimpl
def megaplug_dispatchers():
    yield Dispatcher(name="lopsided", install=unsupervise_one_rank)


@hookimpl
def megaplug_recipes():
    from megaplug_qwen35.recipes.catalog import recipes

    tiny = next(recipes())

    def build(config):
        from megatron.bridge.peft.lora import LoRA

        tiny.build(config)
        config.peft = LoRA(target_modules=["linear_qkv", "linear_fc2", "in_proj"], dim=4, dropout=0.0)

    yield replace(tiny, name="tiny_lora", task="peft", build=build)
