"""Derive from a config what the estimates of memory and speed share: the pipeline stages and the micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from core_hooks.api.config import is_packed
from core_hooks.api.footprint import Footprint
from core_hooks.api.layout import Parallel
from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config, ModelConfig
from core_hooks.estimate.memory.activations import Activations, ReviseFootprint
from core_hooks.estimate.memory.parameters import ParameterCounter, ParameterGroup
from core_hooks.shape.linears import Block, Layer, deduplicated_layers, is_lora
from core_hooks.shape.model import GDN_VARIANTS, Shape, read_shape
from core_hooks.shape.pipeline import chunk_sizes
from core_hooks.shape.vocabulary import padded_vocab_size
from core_hooks.upstream.tree import read

# Each of these changes what is stored, or where, in a way that the estimates do not model.
_UNSUPPORTED_SETTINGS = (
    "model.enable_mhc_connections",
    "model.wide_residual",
    "model.mla_down_proj_fusion",
    "model.moe_use_norm_before_up_proj",
    "model.moe_shortcut_connection",
    "model.heterogeneous_block_specs",
    "model.freeze_base_model_for_mtp",
    "model.cpu_offloading",
    "model.fine_grained_activation_offloading",
    "model.moe_paged_stash",
    "model.fp4_param",
    "ddp.use_megatron_fsdp",
    "dist.use_torch_fsdp2",
    "validation.skip_train",
)

WEIGHT_MATRICES = "matrices"
"""Only the weight format revises the footprint of this part. Its one term, "weight", is the bytes of one weight."""

EMBEDDING = "embedding"
"""Only offload revises the footprint of this part, by taking its one term, "weight", off the GPU."""


@dataclass(frozen=True)
class PipelineStage:
    """The model chunks and the parameters of one pipeline rank."""

    rank: int
    is_last: bool
    chunks: Sequence[Sequence[Layer]]
    parameters: Sequence[ParameterGroup]


@dataclass(frozen=True)
class Job:
    """A config in one parallel layout, in the form that the estimates compute with."""

    config: Config
    shape: Shape
    parallel: Parallel
    vocab_size: int | None
    row_length: int
    """This is the longest row of a micro-batch, before context parallelism shards it."""

    activations: Activations
    stages: Sequence[PipelineStage]
    """Among equal stages only the earliest is listed, because it has the most micro-batches in flight."""


def read_job(config: Config, world_size: int, revise: ReviseFootprint, provider: ModelProvider | None) -> Job | None:
    """Return None for a job that cannot be estimated. Bridge must have applied the precision to the config."""
    shape = read_shape(config.model, provider)
    if shape is None or why_not_estimable(config, provider):
        return None
    parallel = Parallel.of(config.model, world_size)
    sizes = chunk_sizes(shape, parallel)
    if sizes is None or not (parallel.dp and parallel.expert_dp):
        return None

    vocab_size = padded_vocab_size(config)
    fp8_bytes = _fp8_bytes_per_weight(config.model)
    bytes_per_weight = revise(Footprint(WEIGHT_MATRICES, 1)).kept.get("weight") or fp8_bytes
    is_embedding_offloaded = not revise(Footprint(EMBEDDING, 1, {"weight": 1})).kept
    counter = ParameterCounter(
        shape, config.peft, parallel, vocab_size or 0, bytes_per_weight, fp8_bytes, is_embedding_offloaded
    )
    stages = _distinct_stages(counter, sizes)

    row_length = _row_length(config)
    tokens = revise(Footprint("micro_batch", row_length * config.train.micro_batch_size / parallel.cp)).tokens
    activations = Activations(shape, config.peft, parallel, revise, tokens, row_length, is_packed(config))
    return Job(config, shape, parallel, vocab_size, row_length, activations, stages)


def _distinct_stages(counter: ParameterCounter, sizes: Sequence[int]) -> list[PipelineStage]:
    """Assign chunks with these numbers of layers to the pipeline ranks, and skip a rank that repeats an earlier one."""
    pp = counter.parallel.pp
    chunks = [counter.shape.layers[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    stages: dict[object, PipelineStage] = {}
    for rank in range(pp):
        is_first = rank == 0
        is_last = rank == pp - 1
        rank_chunks = tuple(chunks[rank::pp])
        key = (is_first, is_last, rank_chunks)
        if key not in stages:
            layers = [deduplicated_layers(chunk, counter.peft) for chunk in rank_chunks]
            parameters = counter.count_stage(blocks_of(layers), is_first=is_first, is_last=is_last)
            stages[key] = PipelineStage(rank, is_last, layers, parameters)
    return list(stages.values())


def _fp8_bytes_per_weight(model: ModelConfig) -> float | None:
    """Return None without FP8. FP8 GEMMs read two one-byte copies of each weight, of which one is transposed."""
    if not model.fp8:
        return None
    return 2 if model.fp8_param else 2 + model.params_dtype.itemsize


def blocks_of(chunks: Sequence[Sequence[Layer]]) -> list[Block]:
    return [block for chunk in chunks for layer in chunk for block in layer]


def _row_length(config: Config) -> int:
    model = config.model
    if model.sequence_packing_scheduler:
        return model.max_seqlen_per_dp_cp_rank * model.context_parallel_size
    packed_length = read(config.dataset, "offline_packing_specs.packed_sequence_size") or 0
    if packed_length > 0:
        return packed_length
    return read(config.dataset, "seq_length") or model.seq_length


def why_not_estimable(config: Config, provider: ModelProvider | None) -> str | None:
    """Name a feature of the job that the estimates do not model, as in "its optimizer is muon"."""
    model = config.model
    shape = read_shape(model, provider)
    if shape is None or not shape.is_known:
        return "it has layers of its own kind"
    if model.experimental_attention_variant not in (None, *GDN_VARIANTS) and not (provider and provider.mixers):
        return f"it has {model.experimental_attention_variant} attention"
    if (model.gtp_weight_remat_size or 1) != 1 or (model.expert_gtp_weight_remat_size or 1) != 1:
        return "its weights are sharded"
    if config.optimizer.optimizer not in ("adam", "sgd"):
        return f"its optimizer is {config.optimizer.optimizer}"
    if config.peft is not None and not is_lora(config.peft):
        return "its adapter is not LoRA with peft.target_modules"
    for key in _UNSUPPORTED_SETTINGS:
        if read(config, key):
            return f"it sets {key}"
    return None
