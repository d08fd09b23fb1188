"""Components that are each wrong in one way."""

import os
import random
from dataclasses import dataclass
from functools import partial

from core_hooks import AttentionBackend, DatasetSource, Dispatcher, PreparedData, Recipe, Speedup, hookimpl, lazy


def attention(fault, chunk):
    for module in chunk.modules():
        if hasattr(module, "core_attention"):
            module.core_attention.forward = partial(fault, module.core_attention.forward)


def leaky(stock, query, key, value, mask, *, packed_seq_params=None, **options):
    """One sample, where the row holds several."""
    if packed_seq_params is None:
        return stock(query, key, value, mask, **options)
    return stock(query[:, None], key[:, None], value[:, None], mask, **options)[:, 0]


def misscaled(stock, query, *rest, **options):
    return stock(query * 1.02, *rest, **options)


def detached(stock, query, key, *rest, **options):
    return stock(query, key.detach(), *rest, **options)


def leaky_recurrence(chunk):
    lazy("megaplug_qwen35.gdn.install:install")("reference", chunk)
    for layer in chunk.modules():
        if rule := getattr(layer, "gated_delta_rule", None):
            layer.gated_delta_rule = lambda rule=rule, **inputs: rule(**inputs | {"cu_seqlens": None})
            layer.gated_delta_rule.ran = rule.ran


def dispatcher(fault, *arguments, **options):
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    made = MoEAlltoAllTokenDispatcher(*arguments, **options)
    made.token_dispatch = partial(fault, made.token_dispatch)
    return made


def loses_a_token(stock, tokens, probabilities):
    """On the second rank only, so that one process would not show it."""
    tokens, probabilities = stock(tokens, probabilities)
    if os.environ["RANK"] == "1":
        tokens = tokens.clone()
        tokens[-1] = 0
    return tokens, probabilities


def starves_the_router(stock, tokens, probabilities):
    return stock(tokens, probabilities.detach())


def skips_a_collective(stock, tokens, probabilities):
    import torch

    if os.environ["RANK"] == "1":
        torch.distributed.barrier()
    return stock(tokens, probabilities)


def drops_a_target(step):
    def drop(batch):
        mask = batch["loss_mask"].clone()
        mask[0, mask[0].argmax()] = 0
        return batch | {"loss_mask": mask}

    return lambda state, batches, *rest: step(state, map(drop, batches), *rest)


@dataclass
class Rows:
    fault: str
    offset: int = 0

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if self.fault == "streaming":
            self.offset += 1
        return {"tokens": [index + self.offset, random.random() * (self.fault == "unseeded")]}

    def __getstate__(self):
        return vars(self) | {"forgetful": {"offset": 0}, "unpicklable": {"f": lambda: 0}}.get(self.fault, {})


def dataset(fault):
    from megatron.bridge.data.base import DatasetProvider

    @dataclass(kw_only=True)
    class Config(DatasetProvider):
        seq_length: int = 32
        dataloader_type: str = "single"

        def build_datasets(self, context):
            return Rows(fault, offset=5), None, None

    return Config()


def prepare(fault, config):
    return PreparedData({"process": os.getpid() if fault == "restless" else 0})


def build(config):
    config.tokenizer.tokenizer_type, config.tokenizer.vocab_size = "NullTokenizer", 64
    config.model.seq_length, config.model.mtp_num_layers = 32, None


def sets(section, name, value, config):
    setattr(getattr(config, section), name, value)


@hookimpl
def megaplug_attention_backends():
    for fault in (leaky, misscaled, detached):
        yield AttentionBackend(kind="softmax", name=fault.__name__, install=partial(attention, fault))
    yield AttentionBackend(kind="softmax", name="unpacked", packed=False, install=partial(attention, leaky))
    configure = lazy("megaplug_qwen35.gdn.install:configure", "reference")
    yield AttentionBackend(kind="gdn", name="leaky", configure=configure, install=leaky_recurrence)


@hookimpl
def megaplug_dispatchers():
    for fault in (loses_a_token, starves_the_router, skips_a_collective):
        yield Dispatcher(name=fault.__name__, factory=partial(dispatcher, fault))


@hookimpl
def megaplug_speedups():
    yield Speedup(name="drops_a_target", wrap_step=drops_a_target)
    yield Speedup(name="on_the_loss", needs=("fused_loss",))
    yield Speedup(name="on_top", needs=("on_the_loss",))


@hookimpl
def megaplug_dataset_sources():
    for fault in ("unseeded", "streaming", "unpicklable", "forgetful", "restless"):
        yield DatasetSource(name=fault, config=partial(dataset, fault), prepare=partial(prepare, fault))


@hookimpl
def megaplug_recipes():
    recipe = partial(Recipe, task="pretrain", model="qwen35_tiny_moe", dataset="mock", build=build)
    yield recipe(name="plain")
    yield recipe(name="faster", profile=partial(sets, "optimizer", "lr", 0.1))
    yield recipe(name="misspelt", profile=partial(sets, "train", "micro_batchsize", 2))
    yield recipe(name="indivisible", profile=partial(sets, "train", "micro_batch_size", 3))
