"""Packed supervised fine-tuning."""

from pathlib import Path
from typing import Any

SAMPLE = Path(__file__).parents[1] / "sample"


def base(config: Any, tokenizer: str, seq_length: int) -> None:
    """What decides convergence, on any hardware."""
    config.tokenizer.tokenizer_model = tokenizer
    config.model.seq_length = seq_length
    config.model.mtp_num_layers = None
    config.model.calculate_per_token_loss = True
    config.ddp.average_in_collective = False
    config.optimizer.lr, config.optimizer.min_lr = 2e-5, 2e-6
    config.scheduler.lr_warmup_iters = 10


def tiny(config: Any) -> None:
    base(config, str(SAMPLE / "tokenizer"), seq_length=256)
    config.tokenizer.use_tokenizer_vocab_size = True
    config.dataset.raw_train_data_blend = [[str(SAMPLE / "sums.jsonl"), str(SAMPLE / "words.jsonl")], [3, 1]]
    config.dataset.num_workers = 0
    config.train.train_iters, config.train.global_batch_size = 20, 4
    config.optimizer.lr, config.optimizer.min_lr = 5e-3, 5e-4
    config.scheduler.lr_warmup_iters = 0
    config.checkpoint.save_interval = 10


def one_h100(tokenizer: str, config: Any) -> None:
    """65,536 tokens a step, with every fusion that Core has."""
    base(config, tokenizer, seq_length=8192)
    config.train.train_iters, config.train.global_batch_size = 100, 8
    config.train.manual_gc, config.train.manual_gc_interval = True, 100
    model = config.model
    model.gradient_accumulation_fusion = model.bias_activation_fusion = True
    model.cross_entropy_loss_fusion, model.cross_entropy_fusion_impl = True, "te"
    model.gdn_pre_gated_delta_rule_fusion = model.gdn_gated_output_norm_fusion = True
