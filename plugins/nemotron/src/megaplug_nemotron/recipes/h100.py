"""Profiles for eight H100s, where 80 GB a card sets the layout."""

from typing import Any

from megaplug_nemotron.recipes import execution


def pretrain(config: Any) -> None:
    execution.eight_gpus(config, tensor=8)
    execution.pretraining(config, nvlink_domain=8)
    model = config.model
    model.recompute_granularity, model.recompute_modules = "selective", ["moe", "layernorm"]
    model.cross_entropy_loss_fusion = False
    config.train.empty_unused_memory_level = 2
    config.train.global_batch_size, model.seq_length = 3072, 8192


def sft(config: Any) -> None:
    execution.eight_gpus(config, tensor=4)
    config.model.moe_flex_dispatcher_num_sms = execution.DISPATCHER_SMS


def peft(config: Any) -> None:
    execution.eight_gpus(config, tensor=1)
    config.model.moe_flex_dispatcher_num_sms = execution.DISPATCHER_SMS
