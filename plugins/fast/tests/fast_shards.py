"""A plugin that lets tests compare a layout with one rank. It goes beside `fast_probe`, whose recipe `lora` it uses.

Every rank cuts its weights out of the same whole tensors, by the offsets at which a checkpoint would store them. After
the first backward pass it writes its adapters' gradients to PROBE_OUT, as shards with those offsets.
"""

import os
import zlib
from functools import partial
from pathlib import Path
from unittest import mock

from core_hooks import ModelProvider, Speedup, hookimpl
from megaplug_nemotron import plugin as nemotron
from megaplug_qwen35 import plugin as qwen

GPT_SIZES = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
GPT_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LATENT_SIZES = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT_SIZES |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
LATENT_SIZES |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
CHUNKS = []


def hybrid_toy(folder):
    from megatron.bridge import AutoBridge

    from megaplug_qwen35.model import text_config

    toy = text_config("qwen35_tiny", num_hidden_layers=2, full_attention_interval=2, num_attention_heads=8)
    return AutoBridge.from_hf_config(toy).get_model_config()


def mamba_toy(folder):
    from megaplug_nemotron.model import model_config

    model = model_config("nemotron_3_nano_tiny", None)
    model.hybrid_layer_pattern, model.num_layers = "ME*E", 4
    return model


def gpt_toy(folder):
    from megatron.bridge import AutoBridge
    from transformers import LlamaConfig

    return AutoBridge.from_hf_config(LlamaConfig(**GPT_SIZES, architectures=["LlamaForCausalLM"])).get_model_config()


def latent_toy(folder):
    from megatron.bridge import AutoBridge
    from transformers import DeepseekV3Config

    toy = DeepseekV3Config(**GPT_SIZES | LATENT_SIZES, architectures=["DeepseekV3ForCausalLM"])
    return AutoBridge.from_hf_config(toy).to_megatron_provider(load_weights=False)


@hookimpl
def megaplug_model_providers():
    real = {each.name: each for plugin in (qwen, nemotron) for each in plugin.megaplug_model_providers()}
    for name, original, build in [("hybrid", "qwen35_tiny", hybrid_toy), ("mamba", "nemotron_3_nano_tiny", mamba_toy)]:
        speedups = ("shards", *real[original].speedups, "cpu_stand_ins")
        yield ModelProvider(name=name, build=build, attention=real[original].attention, speedups=speedups)
    for name, build in [("gpt", gpt_toy), ("latent", latent_toy)]:
        speedups = ("shards", "fused_loss", "host_batch", "short_attention", "fused_attention", "fused_mlp")
        yield ModelProvider(name=name, build=build, speedups=speedups)


def shards_of(chunk):
    """The chunk's tensors as a checkpoint of one rank has them. Each shard's data is a view of the model's."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    from core_hooks.upstream.adapter_rows import adapters_saved_at  # noqa: TID251

    with adapters_saved_at(1):
        state = chunk.sharded_state_dict(metadata={"dp_cp_group": chunk.pg_collection.dp_cp})
    apply_factories(state)
    return [each for each in nested_values(state) if isinstance(each, ShardedTensor)]


def place_of(shard):
    """The shard's index in the whole tensor. A GPT model's has a leading axis for the layer."""
    leading, starts = shard.global_offset[: shard.prepend_axis_num], shard.global_offset[shard.prepend_axis_num :]
    return (*leading, *(slice(start, start + size) for start, size in zip(starts, shard.local_shape, strict=True)))


def whole_weight(shard, config):
    """Numbers that BF16 holds exactly. An adapter's term is about as large as that of its linear layer."""
    import torch

    noise = torch.randn(shard.global_shape, generator=torch.Generator().manual_seed(zlib.crc32(shard.key.encode())))
    if "norm" in shard.key:
        values = float(not config.layernorm_zero_centered_gamma) + noise / 10
    elif "embedding" in shard.key:
        values = noise / 2
    elif "adapter" in shard.key:
        values = noise * 0.5 * noise.size(-1) ** -0.5
    elif len(shard.local_shape) == 2:
        values = noise * 0.4 * noise.size(-1) ** -0.5
    else:
        values = noise / 2 - float("A_log" in shard.key)
    return values.bfloat16()


def wrap_step(step):
    def filling_first(state, batches, model, *rest):
        if (finalize := model.config.finalize_model_grads_func).func is not record:
            model.config.finalize_model_grads_func = partial(record, finalize)
            for chunk in CHUNKS:
                for shard in shards_of(chunk):
                    shard.data.detach().copy_(whole_weight(shard, chunk.config)[place_of(shard)])
        return step(state, batches, model, *rest)

    return filling_first


def record(finalize, *arguments, **options):
    """Each trained parameter shows its gradient in place of its values, while the chunks are cut into shards."""
    import torch

    finalize(*arguments, **options)
    trained = {weight: weight.data for chunk in CHUNKS for weight in chunk.parameters() if weight.requires_grad}
    for weight in trained:
        weight.data = weight.main_grad
    found = [
        (shard.key, shard.global_shape, shard.prepend_axis_num, place_of(shard), shard.data.detach().float().cpu())
        for chunk in CHUNKS
        for shard in shards_of(chunk)
        if ".adapter." in shard.key
    ]
    torch.save(found, Path(os.environ["PROBE_OUT"], f"{torch.distributed.get_rank()}.pt"))
    for weight, values in trained.items():
        weight.data = values


def install(chunk):
    """This comes before the adapters are added. WITHOUT_FIX names a function of the host's that is left out."""
    CHUNKS.append(chunk)
    if name := os.environ.get("WITHOUT_FIX"):
        mock.patch(f"core_hooks.upstream.adapter_gradients.{name}").start()


@hookimpl
def megaplug_speedups():
    yield Speedup(name="shards", install=install, wrap_step=wrap_step)
