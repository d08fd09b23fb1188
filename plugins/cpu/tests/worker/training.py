"""Train a tiny model through Bridge's own loop."""

from data import LENGTH, Rows
from megatron.bridge import AutoBridge
from megatron.bridge.data.packing.config import PackedSequenceSpecs
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.recipes.common import _sft_common
from megatron.bridge.training import initialize
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.config import TokenizerConfig
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from models import VOCAB

import megaplug_cpu
from megaplug_cpu.engine.attention import kernels
from megaplug_cpu.fields import read

initialize.compile_helpers = lambda: None  # the wheel has no Makefile


def override(config, settings):
    for path, value in settings.items():
        section, _, name = path.rpartition(".")
        owner = read(config, section) if section else config
        assert hasattr(owner, name), path
        setattr(owner, name, value)


def configure(folder, packed=True, lora=None, settings=None):
    config = _sft_common()
    config.model = AutoBridge.from_hf_pretrained(folder).get_model_config()
    config.tokenizer = TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCAB)
    config.dataset = Rows(dataloader_type="single", num_workers=0, enable_offline_packing=packed)
    if packed:
        config.dataset.offline_packing_specs = PackedSequenceSpecs(packed_sequence_size=LENGTH, pad_seq_to_mult=8)
    if lora is not None:
        config.peft = LoRA(dim=4, alpha=8, **lora)
    defaults = {
        "model.seq_length": LENGTH,
        "model.make_vocab_size_divisible_by": 8,
        "model.calculate_per_token_loss": True,
        "model.moe_aux_loss_coeff": 0.0,  # its value depends on how the tokens are spread over ranks
        "train.train_iters": 3,
        "train.global_batch_size": 4,
        "validation.eval_iters": 0,
        "optimizer.lr": 3e-3,
        "optimizer.adam_eps": 1e-5,  # else Adam magnifies the rounding of gradients that should be zero
        "scheduler.lr_warmup_iters": 0,
        "checkpoint.pretrained_checkpoint": folder,
        "checkpoint.save": None,
        "checkpoint.load": None,
        "logger.tensorboard_dir": None,
        "logger.log_timers_to_tensorboard": False,
    }
    override(config, {**defaults, **(settings or {})})
    return config


class Record(Callback):
    def __init__(self):
        self.result = {"loss": [], "grad_norm": []}

    def on_train_start(self, context):
        self.result["kernels_before"] = list(kernels(context.model[0]))

    def on_train_step_end(self, context):
        if "lm loss" in context.loss_dict:
            self.result["loss"].append(float(context.loss_dict["lm loss"]))
        self.result["grad_norm"].append(float(context.grad_norm))
        self.result["kernels"] = list(kernels(context.model[0]))


def train(record=None, **arguments):
    config, record = configure(**arguments), record or Record()
    megaplug_cpu.adapt(config)
    try:
        (finetune if config.peft else pretrain)(config, forward_step, callbacks=[record])
    except SystemExit as stop:  # how Bridge ends at train.exit_interval
        assert not stop.code
    return record.result
