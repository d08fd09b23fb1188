"""Runs where Bridge is imported: unresolved configs of toy and real models, made from Hugging Face configs."""

import copy
import functools
import os

import torch
import transformers
from family_configs import FAMILIES
from megatron.bridge import AutoBridge
from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
from megatron.bridge.data.packing.config import PackedSequenceSpecs
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.hybrid.hybrid_provider import HybridModelProvider
from megatron.bridge.peft.dora import DoRA
from megatron.bridge.peft.lora import LoRA

from core_hooks import upstream
from core_hooks.api.layout import SIZE_FIELDS
from core_hooks.api.machine import Hardware
from core_hooks.builtin.datasets import pretraining_config
from core_hooks.builtin.huggingface import config_of
from core_hooks.config.defaults import default_config
from core_hooks.upstream.tree import read
from megaplug_nemotron.model import hf_config as nemotron
from megaplug_qwen35.model import text_config as qwen35

SHORT = {name.removeprefix("given_"): f"model.{field}" for name, field in SIZE_FIELDS.items()}
SHORT |= {"sp": "model.sequence_parallel", "mtp": "model.mtp_num_layers"}
TARGETS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj", "out_proj"]
TARGETS += [f"linear_{name}_proj" for name in ("q", "q_down", "q_up", "kv_down", "kv_up")]
GPT = {"vocab_size": 120, "hidden_size": 48, "num_hidden_layers": 6, "num_attention_heads": 12, "head_dim": 8}
GPT |= {"num_key_value_heads": 2, "intermediate_size": 40, "dtype": "bfloat16"}


def qwen35_slice():
    """Eight layers of 35B-A3B, with the experts of one rank in eight."""
    config = qwen35("qwen35_35b_a3b")
    config.layer_types, config.num_hidden_layers, config.num_experts = config.layer_types[:8], 8, 32
    return config


MODELS = {
    "llama": lambda: transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **GPT),
    "qwen2": lambda: transformers.Qwen2Config(architectures=["Qwen2ForCausalLM"], tie_word_embeddings=True, **GPT),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], num_experts=6, num_experts_per_tok=2, moe_intermediate_size=18, **GPT
    ),
    "qwen35_slice": qwen35_slice,
    **FAMILIES,
}


# Bridge's older kind of model config. The GPT is GPT-2's design: biases, LayerNorm and learned positions.
SMALL = {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 120}
PROVIDERS = {
    "gpt_provider": lambda: GPTModelProvider(**SMALL),
    "hybrid_provider": lambda: HybridModelProvider(hybrid_layer_pattern="M-*-", mamba_num_groups=2, **SMALL),
}


def hf_config(name):
    return MODELS[name]() if name in MODELS else nemotron(name) if name.startswith("nemotron") else qwen35(name)


@functools.cache
def model_config(name):
    return PROVIDERS[name]() if name in PROVIDERS else config_of(AutoBridge.from_hf_config(hf_config(name)))


def make(model, settings):
    """`settings` has dotted names, the short ones above, "data" (packed or budget), and "lora" or "dora"."""
    settings = {"model.seq_length": 48, "train.global_batch_size": 48, **settings}
    config, length = default_config("sft"), settings["model.seq_length"]
    config.model = copy.deepcopy(model_config(model))
    config.mixed_precision = upstream.named_precision("bf16_mixed")
    config.dataset = dataset(settings.pop("data", None), length)
    for key, method in {"lora": LoRA, "dora": DoRA}.items():
        if key in settings:
            config.peft = method(**{"target_modules": TARGETS, **settings.pop(key)})
            config.checkpoint.pretrained_checkpoint = "weights"
    if config.model.num_moe_experts:
        config.model.moe_token_dispatcher_type = "alltoall"
    for key, value in settings.items():
        section, _, name = SHORT.get(key, key).rpartition(".")
        assert hasattr(read(config, section), name), key
        setattr(read(config, section), name, getattr(torch, value) if name.endswith("dtype") else value)
    return config


def dataset(kind, length):
    if kind is None:
        config = pretraining_config()
        config.seq_length = length
        return config
    config = GPTSFTDatasetConfig(seq_length=length, dataset_root="data", dataloader_type="single")
    if kind == "packed":
        config.enable_offline_packing = True
        config.offline_packing_specs = PackedSequenceSpecs(packed_sequence_size=length)
    config.enable_global_batch_packing = kind == "budget"
    return config


def resolved(config, world):
    os.environ["WORLD_SIZE"] = str(world)
    with upstream.simulating_hardware(Hardware.parse("h100")):
        upstream.resolve(config)
    return config
