"""A third party's plugin that uses every training hook, and none of the bundled models, data or recipes.

Only for the warm server, where Megatron is already imported.
"""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.data.base import DatasetProvider
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from transformers import Qwen3MoeConfig

from core_hooks import AttentionBackend, DatasetSource, Dispatcher, ModelProvider, PreparedData, Recipe, hookimpl

LENGTH, LEARNED = 16, 5


def toy(vocabulary, folder):
    widths = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "moe_intermediate_size": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4}
    config = Qwen3MoeConfig(
        vocab_size=vocabulary, num_experts_per_tok=2, architectures=["Qwen3MoeForCausalLM"], **widths, **counts
    )
    return AutoBridge.from_hf_config(config).get_model_config()


@dataclass(kw_only=True)
class Counting(DatasetProvider):
    seq_length: int = LENGTH
    dataloader_type: str = "single"

    def build_datasets(self, context):
        places = torch.arange(LENGTH)
        shared = {"position_ids": places, "loss_mask": (places < LEARNED).float()}
        rows = [{"tokens": places + n, "labels": places + n + 1, **shared} for n in range(context.train_samples)]
        return rows, None, None


class Courier(MoEAlltoAllTokenDispatcher):
    """Writes down what it carries, and scales what it brings back."""

    def __init__(self, *arguments, scale, **options):
        super().__init__(*arguments, **options)
        self.scale = scale

    def token_dispatch(self, tokens, probabilities):
        arrived, probabilities = super().token_dispatch(tokens, probabilities)
        trip = {"sent": self.input_splits.tolist(), "arrived": len(arrived)}
        with Path(f"{os.environ['TRIPS']}{torch.distributed.get_rank()}").open("a") as file:
            print(json.dumps(trip), file=file)
        return arrived, probabilities

    def token_combine(self, *arguments, **options):
        return super().token_combine(*arguments, **options) * self.scale


def mute(chunk):
    for layer in chunk.decoder.layers:
        layer.self_attention.core_attention.register_forward_hook(lambda module, inputs, output: output * 0)


def grow(chunk):
    chunk.extra = torch.nn.Parameter(torch.ones(1))


def build(config):
    config.tokenizer.tokenizer_type, config.tokenizer.vocab_size = "NullTokenizer", 64
    config.model.init_method_std = 0.1
    config.dataset.num_workers = 0
    config.train.train_iters, config.train.global_batch_size = 2, 2


@hookimpl
def megaplug_model_providers():
    for name, vocabulary in [("small", 128), ("wide", 4096)]:
        yield ModelProvider(name=name, build=partial(toy, vocabulary))


@hookimpl
def megaplug_attention_backends():
    yield AttentionBackend(kind="softmax", name="muted", install=mute, kernels=lambda chunk: ["silence"])
    yield AttentionBackend(kind="softmax", name="growing", install=grow)


@hookimpl
def megaplug_dispatchers():
    yield Dispatcher(name="courier", factory=partial(Courier, scale=1))
    yield Dispatcher(name="thief", factory=partial(Courier, scale=0))


@hookimpl
def megaplug_dataset_sources():
    yield DatasetSource(name="counting", config=Counting, prepare=lambda config: PreparedData({"rule": "n + 1"}))


@hookimpl
def megaplug_recipes():
    yield Recipe(name="outside", task="pretrain", model="small", dataset="counting", build=build)
