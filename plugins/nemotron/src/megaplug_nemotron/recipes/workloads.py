"""What is trained, on any hardware. Every setting that decides convergence belongs here."""

from typing import Any

from megatron.bridge.training.mixed_precision import bf16_mixed

from core_hooks import Config
from megaplug_nemotron.sizes import HUB_NAME, SAMPLE


def pretrain(config: Config) -> None:
    _common(config)
    _batches(config, steps=39_735, size=512, micro=2, length=4096)
    _adam(config, lr=1.6e-3, min_lr=1.6e-5, warmup=333, decay=0.033)
    config.ddp.average_in_collective = True
    config.dataset.create_attention_mask = False  # the step drops it, at length squared bytes a sample
    config.validation.eval_interval, config.validation.eval_iters = 500, 32
    config.tokenizer.use_tokenizer_vocab_size = True
    if "hf_model_id" not in (config.model.extra_checkpoint_metadata or {}):  # else the weights fix it
        config.model.vocab_size = None


def benchmark(config: Config) -> None:
    """Every expert gets the same load whatever the router says, so that steps take the same time."""
    vocabulary = config.model.vocab_size
    pretrain(config)
    config.model.moe_router_force_load_balancing = bool(config.model.num_moe_experts)
    config.model.vocab_size, config.tokenizer.use_tokenizer_vocab_size = vocabulary, False
    _batches(config, steps=50, size=512, micro=2, length=8192)
    config.scheduler.lr_warmup_iters = 10
    config.validation.eval_iters = 0
    config.checkpoint.save_interval = 0
    config.ddp.check_for_nan_in_grad = config.rerun_state_machine.check_for_nan_in_loss = False


def sft(config: Config) -> None:
    _finetune(config, lr=5e-6)


def peft(config: Config) -> None:
    _finetune(config, lr=1e-4)
    adapter: Any = "lora"  # rank 32 and alpha 32, on the linear layers that this model has
    config.peft = adapter


def tiny(config: Config) -> None:
    sft(config)
    _batches(config, steps=20, size=4, micro=1, length=256)
    _adam(config, lr=5e-3, min_lr=5e-4, warmup=0, decay=0.1)
    config.tokenizer.tokenizer_model = str(SAMPLE / "tokenizer")
    config.dataset.raw_train_data_path = str(SAMPLE / "counting.jsonl")
    config.dataset.num_workers = 0
    config.checkpoint.save_interval = 10


def _finetune(config: Config, lr: float) -> None:
    _common(config)
    _batches(config, steps=1000, size=128, micro=1, length=2048)
    _adam(config, lr=lr, min_lr=0.0, warmup=50, decay=0.1)
    config.dataset.enable_offline_packing = True
    config.model.calculate_per_token_loss = True
    config.ddp.average_in_collective = False  # the per-token loss is divided once, after the sum


def _common(config: Config) -> None:
    config.mixed_precision = bf16_mixed()
    config.mixed_precision.grad_reduce_in_fp32 = True  # this one overwrites ddp's
    config.tokenizer.tokenizer_model = config.tokenizer.tokenizer_model or HUB_NAME  # another model may bring its own
    config.rng.seed = 1234
    config.checkpoint.save_interval = 200
    config.model.init_method_std = 0.0173


def _batches(config: Config, *, steps: int, size: int, micro: int, length: int) -> None:
    config.train.train_iters, config.train.global_batch_size, config.train.micro_batch_size = steps, size, micro
    config.model.seq_length = length


def _adam(config: Config, *, lr: float, min_lr: float, warmup: int, decay: float) -> None:
    optimizer, scheduler = config.optimizer, config.scheduler
    optimizer.optimizer, optimizer.clip_grad = "adam", 1.0
    optimizer.adam_beta1, optimizer.adam_beta2, optimizer.adam_eps = 0.9, 0.95, 1e-8
    optimizer.lr, optimizer.min_lr = lr, min_lr
    scheduler.lr_decay_style, scheduler.lr_warmup_iters = "cosine", warmup
    # The scheduler's pair is the one in effect.
    optimizer.weight_decay = scheduler.start_weight_decay = scheduler.end_weight_decay = decay
