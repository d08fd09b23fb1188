"""What decides convergence, on any hardware. The host's defaults give Adam, clipping, cosine decay and the seed."""

from typing import Any

from core_hooks import Config
from megaplug_qwen35 import family
from megaplug_qwen35.sizes import SAMPLE


def _base(config: Config, tokenizer: str, seq_length: int) -> None:
    config.tokenizer.tokenizer_model = config.tokenizer.tokenizer_model or tokenizer  # another model may bring its own
    config.model.seq_length = seq_length
    config.model.init_method_std = 0.02
    if family.is_qwen35(config.model):
        family.routing(config.model)


def pretrain(tokenizer: str, config: Config, *, global_batch_size: int) -> None:
    _base(config, tokenizer, 4096)
    config.tokenizer.use_tokenizer_vocab_size = True
    config.model.mtp_loss_scaling_factor = 0.1
    config.train.train_iters, config.train.global_batch_size = 300_000, global_batch_size
    config.optimizer.lr, config.optimizer.min_lr = 3e-4, 3e-5
    config.scheduler.lr_warmup_iters = 500
    config.optimizer.weight_decay = config.scheduler.start_weight_decay = config.scheduler.end_weight_decay = 0.033
    config.validation.eval_interval, config.validation.eval_iters = 500, 32


def sft(tokenizer: str, config: Config, *, seq_length: int) -> None:
    """One epoch at 65,536 token slots a step. `model.mtp_num_layers=1` trains the MTP layer too."""
    _base(config, tokenizer, seq_length)
    config.model.mtp_num_layers = None
    config.model.calculate_per_token_loss = True
    config.ddp.average_in_collective = False
    config.train.train_iters, config.train.num_epochs = None, 1
    config.train.global_batch_size = 65536 // seq_length
    config.optimizer.lr, config.optimizer.min_lr = 2e-5, 2e-6
    config.scheduler.lr_warmup_iters = 10


def sft_by_conversations(tokenizer: str, config: Config) -> None:
    """Each step takes 64 conversations and packs them anew, as verl does."""
    sft(tokenizer, config, seq_length=2048)
    config.train.global_batch_size = 64
    config.dataset.enable_offline_packing, config.dataset.enable_global_batch_packing = False, True
    config.model.sequence_packing_scheduler = "dp_balanced"


def lora(tokenizer: str, config: Config) -> None:
    sft(tokenizer, config, seq_length=4096)
    config.optimizer.lr, config.optimizer.min_lr = 1e-4, 0.0
    adapter: Any = "lora"  # rank 32 and alpha 32, on the linear layers that this model has
    config.peft = adapter


def tiny(config: Config) -> None:
    config.tokenizer.tokenizer_model = tokenizer = str(SAMPLE / "tokenizer")
    sft(tokenizer, config, seq_length=256)
    config.tokenizer.use_tokenizer_vocab_size = True
    config.dataset.raw_train_data_blend = [[str(SAMPLE / "sums.jsonl"), str(SAMPLE / "words.jsonl")], [3, 1]]
    config.dataset.num_workers = 0
    config.train.train_iters, config.train.num_epochs, config.train.global_batch_size = 20, None, 4
    config.optimizer.lr, config.optimizer.min_lr = 5e-3, 5e-4
    config.scheduler.lr_warmup_iters = 0
    config.checkpoint.save_interval = 10
