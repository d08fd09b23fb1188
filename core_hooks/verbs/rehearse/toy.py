"""Turn a recipe's config into a toy with the same parallel layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from core_hooks.api.errors import MegaplugError
from core_hooks.api.layout import world_size
from core_hooks.api.records import DatasetSource, ModelProvider
from core_hooks.api.types import Config, ModelConfig
from core_hooks.config.build import lacks_data
from core_hooks.upstream.tree import read

VOCABULARY = 512
STEPS = 4
SAVED_AT = 2
_SAMPLE_LENGTH = 128
_WEIGHT_SIZE = 0.06
"""At the usual 0.02 a toy's layers add so little that a lost boundary barely moves the loss."""

type Role = Literal["weights", "adapters", "single", "layout"]
"""The runs of a rehearsal: a step that makes the shared weights, another for PEFT's, one process, and the layout."""


@dataclass
class Toy:
    """Called on the config after the user's overrides. `replaced` says what it did, in words."""

    role: Role
    ranks: int
    folder: Path
    pad_multiple: int | None
    """The real layout's. With another, one process would pack other rows, and route other tokens."""

    replaced: list[str] = field(default_factory=list)

    def __call__(self, config: Config, provider: ModelProvider | None, source: DatasetSource | None) -> None:
        self.replaced.clear()
        (provider.shrink if provider and provider.shrink else _shrink_transformer)(config)
        config.model.init_method_std = _WEIGHT_SIZE
        self.replaced.append(f"model: {config.model.num_layers} layers of width {config.model.hidden_size}, random")
        self._choose_data(config, source)
        if specs := read(config, "dataset.offline_packing_specs"):
            specs.pad_seq_to_mult = self.pad_multiple
        self._shorten(config)
        self.replaced += [f"{name} is off: it {reason}" for name, reason in _switch_off_randomness(config)]
        self.replaced += _shared_adapters(config)
        config.checkpoint.pretrained_checkpoint = (
            None if self.role == "weights" else str(self.folder / "weights/checkpoints")
        )
        if self.role != "layout":
            _one_process(config)
        if self.role in ("weights", "adapters"):
            config.train.train_iters = 1
        if self.role == "weights":
            config.peft = None

    def _choose_data(self, config: Config, source: DatasetSource | None) -> None:
        if source and source.sample and (lacks_data(config, source) or not source.alternatives):
            config.model.seq_length = config.dataset.seq_length = _SAMPLE_LENGTH
            if config.model.max_seqlen_per_dp_cp_rank:
                config.model.max_seqlen_per_dp_cp_rank = _SAMPLE_LENGTH
            tokenizer = config.tokenizer
            tokenizer.tokenizer_type, tokenizer.vocab_size = "NullTokenizer", VOCABULARY
            tokenizer.tokenizer_model = None  # type: ignore[assignment]  # its default
            source.sample(config, str(self.folder), min(VOCABULARY, config.model.vocab_size or VOCABULARY))
            self.replaced.append(f"data: a generated sample in rows of {_SAMPLE_LENGTH}, since none was named")
        else:
            whose = "yours" if source else "the recipe's or yours"
            self.replaced.append(f"data: {whose}, with each token id taken modulo {VOCABULARY}")

    def _shorten(self, config: Config) -> None:
        model, train, schedule = config.model, config.train, config.scheduler
        data_parallel = self.ranks // (
            model.tensor_model_parallel_size * model.pipeline_model_parallel_size * model.context_parallel_size
        )
        micro_batches = model.pipeline_model_parallel_size if model.virtual_pipeline_model_parallel_size else 2
        if getattr(config.dataset, "enable_global_batch_packing", False):
            micro_batches = 8  # samples, here
        train.global_batch_size = train.micro_batch_size * data_parallel * micro_batches
        train.train_iters, train.train_samples, train.num_epochs, train.rampup_batch_size = STEPS, None, None, None
        train.exit_interval = SAVED_AT if self.role == "layout" else None
        # Large enough that a wrong update, or a lost optimizer state, shows in the next loss.
        config.optimizer.lr, config.optimizer.min_lr = 1e-3, 1e-4
        config.optimizer.adam_eps = 1e-6  # or Adam magnifies the rounding of gradients that should be zero
        schedule.lr_warmup_iters = schedule.lr_warmup_samples = 0
        schedule.lr_warmup_fraction = schedule.lr_decay_iters = schedule.lr_decay_samples = schedule.max_steps = None
        config.validation.eval_iters, config.validation.eval_global_batch_size = 0, None
        config.checkpoint.save_interval, config.checkpoint.save_retain_interval = STEPS, None
        config.checkpoint.load = config.checkpoint.save = str(self.folder / self.role / "checkpoints")
        config.logger.tensorboard_dir = config.logger.wandb_project = None
        config.dataset.num_workers = 0
        self.replaced.append(f"schedule: {STEPS} steps of {train.global_batch_size} samples at lr 1e-3, no validation")


def default_ranks(model: ModelConfig, real_ranks: int) -> int:
    """One copy of the model; two where a copy is one rank, so that data parallelism is still tried."""
    return world_size(model, min(real_ranks, 2))


def _shared_adapters(config: Config) -> Iterator[str]:
    size = config.model.expert_model_parallel_size
    if size > 1 and getattr(config.peft, "share_expert_adapters", False):
        yield (
            f"gradient norm: an adapter that experts share counts once. The real run, like Bridge, counts it {size} "
            "times, and so reports a larger norm and clips sooner than one GPU would"
        )


def _switch_off_randomness(config: Config) -> Iterator[tuple[str, str]]:
    model = config.model
    if getattr(config.peft, "dropout", 0):
        config.peft.dropout = 0.0
        yield "peft.dropout", "draws other numbers on each rank"
    for name, off, reason in [
        ("moe_aux_loss_coeff", 0.0, "depends on how tokens are spread over ranks"),
        ("moe_z_loss_coeff", None, "depends on how tokens are spread over ranks"),
        ("moe_router_force_load_balancing", False, "routes at random on each rank"),
        ("hidden_dropout", 0.0, "draws other numbers on each rank"),
        ("attention_dropout", 0.0, "draws other numbers on each rank"),
    ]:
        if getattr(model, name, None) and (model.num_moe_experts or not name.startswith("moe_")):
            setattr(model, name, off)
            yield f"model.{name}", reason


def _one_process(config: Config) -> None:
    model = config.model
    if model.max_seqlen_per_dp_cp_rank:
        model.max_seqlen_per_dp_cp_rank *= model.context_parallel_size
    model.tensor_model_parallel_size = model.pipeline_model_parallel_size = model.context_parallel_size = 1
    model.expert_model_parallel_size = model.expert_tensor_parallel_size = 1
    model.virtual_pipeline_model_parallel_size = model.pipeline_model_parallel_layout = None
    model.num_layers_in_first_pipeline_stage = model.num_layers_in_last_pipeline_stage = None
    model.recompute_granularity = model.recompute_method = model.recompute_num_layers = None
    model.sequence_parallel = False
    if pattern := getattr(model, "hybrid_layer_pattern", None):
        model.hybrid_layer_pattern = pattern.replace("|", "")  # or Core builds only the first stage


def _shrink_transformer(config: Config) -> None:
    """For a plain transformer whose provider has no shrunken form."""
    model = config.model
    if (
        getattr(model, "hybrid_layer_pattern", None)
        or model.multi_latent_attention
        or model.pipeline_model_parallel_layout
    ):
        raise MegaplugError("This model has no shrunken form to rehearse. Its ModelProvider needs a `shrink` function.")
    tensor = model.tensor_model_parallel_size
    model.num_layers = max(2, model.pipeline_model_parallel_size * (model.virtual_pipeline_model_parallel_size or 1))
    model.num_layers_in_first_pipeline_stage = model.num_layers_in_last_pipeline_stage = None
    model.hidden_size, model.kv_channels, model.ffn_hidden_size = 64, 16, 32 * tensor
    model.num_query_groups, model.num_attention_heads = tensor, 2 * tensor
    if model.num_moe_experts:
        model.moe_layer_freq = 1
        model.num_moe_experts = math.lcm(model.expert_model_parallel_size, 2 * model.moe_router_topk)
        model.moe_ffn_hidden_size = 16 * tensor
        model.moe_shared_expert_intermediate_size = model.moe_shared_expert_intermediate_size and 16 * tensor
