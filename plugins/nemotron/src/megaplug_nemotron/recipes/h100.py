"""Profiles for H100s, where 80 GB a card sets the layout."""

from core_hooks import Config
from megaplug_nemotron import family
from megaplug_nemotron.recipes import execution


def pretrain(config: Config) -> None:
    execution.layout(config, tensor=8)
    execution.pretraining(config, nvlink_domain=8)
    model = config.model
    model.recompute_granularity = "selective"
    model.recompute_modules = ["moe" if model.num_moe_experts else "mlp", "layernorm"]
    model.cross_entropy_loss_fusion = False
    config.train.global_batch_size, model.seq_length = 3072, 8192


def sft(config: Config) -> None:
    execution.layout(config, tensor=4)
    execution.dispatcher_sms(config)
    _packed(config, tokens=8192)


def peft(config: Config) -> None:
    execution.layout(config, tensor=1)
    execution.dispatcher_sms(config)
    _packed(config, tokens=16384)


def peft_on_one(config: Config) -> None:
    """The frozen weights take 59 of the card's 79 GiB, which leaves room for the last layers' activations."""
    execution.layout(config, tensor=1, expert=1)
    _packed(config, tokens=16384)
    model = config.model
    model.recompute_granularity, model.recompute_method = "full", "block"
    model.recompute_num_layers = 42 if family.is_nemotron(model) else model.num_layers


def _packed(config: Config, *, tokens: int) -> None:
    """`tokens` is the most that `merged_rows` may run at once. Garbage is collected on the same step on all ranks."""
    config.model.max_seqlen_per_dp_cp_rank = tokens
    config.train.manual_gc, config.train.manual_gc_interval = True, 100
