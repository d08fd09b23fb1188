"""Turn a recipe's config into a toy with the same parallel layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from core_hooks.api.errors import MegaplugError
from core_hooks.api.layout import Parallel, world_size
from core_hooks.api.records import DatasetSource, ModelProvider
from core_hooks.api.types import Config, ModelConfig
from core_hooks.config.build import lacks_data
from core_hooks.upstream.tree import read

VOCABULARY = 512
STEPS = 4
CHECKPOINT_STEP = 2
_SAMPLE_LENGTH = 128
_INIT_STD = 0.06
"""At the usual 0.02, a toy's layers add so little that attention across samples would barely move the loss."""

type Role = Literal["weights", "adapters", "single", "layout"]
"""A rehearsal makes the shared weights, then the adapters if any, and then trains in one process and in the layout."""


@dataclass
class Toy:
    """Shrinks a config when it is called after the user's overrides. `replaced` then describes each change."""

    role: Role
    ranks: int
    folder: Path
    pad_multiple: int | None
    """This is the real layout's. With another value, one process would pack other rows and route other tokens."""

    replaced: list[str] = field(default_factory=list)

    def __call__(self, config: Config, provider: ModelProvider | None, source: DatasetSource | None) -> None:
        self.replaced.clear()
        if provider and provider.shrink:
            provider.shrink(config)
        else:
            _shrink_transformer(config)
        config.model.init_method_std = _INIT_STD
        self.replaced.append(f"model: {config.model.num_layers} layers of width {config.model.hidden_size}, random")
        self._choose_data(config, source)
        if specs := read(config, "dataset.offline_packing_specs"):
            specs.pad_seq_to_mult = self.pad_multiple
        self._shorten_schedule(config)
        self.replaced += [f"{name} is off: it {reason}" for name, reason in _switch_off_randomness(config)]
        self.replaced += _shared_adapter_notes(config)
        config.checkpoint.pretrained_checkpoint = (
            None if self.role == "weights" else str(self.folder / "weights/checkpoints")
        )
        if self.role != "layout":
            _use_one_process(config)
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
            tokenizer.tokenizer_type = "NullTokenizer"
            tokenizer.vocab_size = VOCABULARY
            # None is this field's default, although its annotation does not allow it.
            tokenizer.tokenizer_model = None  # type: ignore[assignment]
            source.sample(config, str(self.folder), min(VOCABULARY, config.model.vocab_size or VOCABULARY))
            self.replaced.append(f"data: a generated sample in rows of {_SAMPLE_LENGTH}, since none was named")
        else:
            whose = "yours" if source else "the recipe's or yours"
            self.replaced.append(f"data: {whose}, with each token id taken modulo {VOCABULARY}")

    def _shorten_schedule(self, config: Config) -> None:
        model = config.model
        train = config.train
        scheduler = config.scheduler
        data_parallel = Parallel.of(model, self.ranks).dp
        micro_batches = model.pipeline_model_parallel_size if model.virtual_pipeline_model_parallel_size else 2
        if getattr(config.dataset, "enable_global_batch_packing", False):
            # Here the batch size counts samples, which are then packed into fewer micro-batches.
            micro_batches = 8
        train.global_batch_size = train.micro_batch_size * data_parallel * micro_batches
        train.train_iters = STEPS
        train.train_samples = train.num_epochs = train.rampup_batch_size = None
        train.exit_interval = CHECKPOINT_STEP if self.role == "layout" else None
        # This rate is large enough that a wrong update, or a lost optimizer state, shows in the next loss.
        config.optimizer.lr = 1e-3
        config.optimizer.min_lr = 1e-4
        # With a smaller epsilon, Adam would magnify the rounding error in gradients that should be zero.
        config.optimizer.adam_eps = 1e-6
        scheduler.lr_warmup_iters = scheduler.lr_warmup_samples = 0
        scheduler.lr_warmup_fraction = scheduler.lr_decay_iters = scheduler.lr_decay_samples = scheduler.max_steps = (
            None
        )
        config.validation.eval_iters = 0
        config.validation.eval_global_batch_size = None
        config.checkpoint.save_interval = STEPS
        config.checkpoint.save_retain_interval = None
        config.checkpoint.load = config.checkpoint.save = str(self.folder / self.role / "checkpoints")
        config.logger.tensorboard_dir = config.logger.wandb_project = None
        config.dataset.num_workers = 0
        self.replaced.append(f"schedule: {STEPS} steps of {train.global_batch_size} samples at lr 1e-3, no validation")


def default_ranks(model: ModelConfig, real_ranks: int) -> int:
    """Count the ranks of one model replica. If that is a single rank, use two, so that data parallelism is tested."""
    return world_size(model, min(real_ranks, 2))


def _shared_adapter_notes(config: Config) -> Iterator[str]:
    size = config.model.expert_model_parallel_size
    if size > 1 and getattr(config.peft, "share_expert_adapters", False):
        yield (
            f"gradient norm: an adapter that experts share counts once. The real run, like Bridge, counts it {size} "
            "times, and so reports a larger norm and clips sooner than one GPU would"
        )


def _switch_off_randomness(config: Config) -> Iterator[tuple[str, str]]:
    """Turn off what would differ between the layout and one process. Yield each setting with the reason."""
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


def _use_one_process(config: Config) -> None:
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
        # With the stage boundaries left in, Core would build only the first stage.
        model.hybrid_layer_pattern = pattern.replace("|", "")


def _shrink_transformer(config: Config) -> None:
    """Shrink a plain transformer whose provider has no `shrink` function."""
    model = config.model
    for key in ("hybrid_layer_pattern", "pipeline_model_parallel_layout"):
        if getattr(model, key, None):
            raise MegaplugError(
                f"This model has no shrunken form to rehearse, since model.{key} is set and its ModelProvider has no "
                "`shrink` function. `megaplug check` still checks the job."
            )
    tp = model.tensor_model_parallel_size
    model.num_layers = max(2, model.pipeline_model_parallel_size * (model.virtual_pipeline_model_parallel_size or 1))
    model.num_layers_in_first_pipeline_stage = model.num_layers_in_last_pipeline_stage = None
    model.hidden_size = 64
    model.kv_channels = 16
    model.ffn_hidden_size = 32 * tp
    model.num_query_groups = tp
    model.num_attention_heads = 2 * tp
    if model.multi_latent_attention:
        _shrink_latent_attention(model)
    if model.num_moe_experts:
        model.moe_layer_freq = 1
        # The groups that a token may choose from must hold more experts than it takes.
        groups = model.moe_router_num_groups or 1
        model.num_moe_experts = math.lcm(model.expert_model_parallel_size, 2 * groups * model.moe_router_topk)
        model.moe_ffn_hidden_size = 16 * tp
        if model.moe_shared_expert_intermediate_size:
            model.moe_shared_expert_intermediate_size = 16 * tp


def _shrink_latent_attention(model: Any) -> None:
    """Core pads the values of a packed row if their heads are smaller than the keys'. The toy keeps that relation."""
    has_equal_heads = model.qk_head_dim + model.qk_pos_emb_head_dim == model.v_head_dim
    model.num_query_groups = model.num_attention_heads
    model.qk_head_dim = model.qk_pos_emb_head_dim = model.kv_channels
    model.v_head_dim = model.kv_channels * (2 if has_equal_heads else 1)
    model.kv_lora_rank = 16 * model.tensor_model_parallel_size
    if model.q_lora_rank:
        model.q_lora_rank = 2 * model.kv_lora_rank
