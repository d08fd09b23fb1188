"""Recipes for any model, on this plugin's packed rows. The host's defaults give Adam, clipping and cosine decay."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from core_hooks import Config, Recipe

_ROW = 4096
_TOKENS_A_STEP = 65536


def recipes() -> Iterator[Recipe]:
    generic = partial(
        Recipe,
        generic=True,
        model="huggingface",
        dataset="parquet_blend",
        hardware="h100:1",
        components={"speedups": "auto"},
        profile=_on_gpus,
    )
    model = "the model that hf_model or model names"
    yield generic(name="hf_sft_config", summary=f"Packed SFT of {model}", build=_sft)
    yield generic(
        name="hf_peft_config", aliases=("hf_lora_config",), summary=f"Packed LoRA of {model}", task="peft", build=_lora
    )
    yield generic(name="hf_pretrain_config", summary=f"Raw text for {model}", task="pretrain", build=_pretrain)


def _one_epoch(config: Config, rate: float) -> None:
    config.model.seq_length = _ROW
    config.model.calculate_per_token_loss = True  # every learned token counts alike, however the rows are packed
    config.ddp.average_in_collective = False
    config.train.train_iters, config.train.num_epochs = None, 1
    config.train.global_batch_size = _TOKENS_A_STEP // _ROW
    config.optimizer.lr = rate
    config.scheduler.lr_warmup_fraction = 0.03
    config.validation.start_eval_at_iter = 0


def _sft(config: Config) -> None:
    _one_epoch(config, 2e-5)
    config.model.mtp_num_layers = None


def _lora(config: Config) -> None:
    _sft(config)
    adapter: Any = "lora"
    config.peft, config.optimizer.lr = adapter, 1e-4


def _pretrain(config: Config) -> None:
    """Weights that have been trained take a lower rate than random ones."""
    origin = getattr(config.model, "extra_checkpoint_metadata", None) or {}
    has_weights = origin.get("hf_model_id") or getattr(config.model, "hf_model_id", None)
    _one_epoch(config, 2e-5 if has_weights else 3e-4)


def _on_gpus(config: Config) -> None:
    config.model.gradient_accumulation_fusion = True  # Bridge's default depends on what is installed
    config.train.manual_gc, config.train.manual_gc_interval = True, 100
    if config.model.num_moe_experts:  # their loads change all the time
        config.env_vars["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
