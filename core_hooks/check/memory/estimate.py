"""Estimate the peak of `torch.cuda.max_memory_allocated()` on a run's fullest GPU."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from core_hooks.api.footprint import Footprint
from core_hooks.api.layout import Parallel
from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config
from core_hooks.check.linears import Block, decoder_layers, is_lora, linears
from core_hooks.check.memory.activations import Activations, Revise
from core_hooks.check.memory.parameters import WHOLE, Parameters
from core_hooks.check.memory.passes import Layer, chunk_footprint, head_footprint, logit_bytes
from core_hooks.check.memory.state import state_bytes
from core_hooks.check.memory.vocabulary import padded_vocabulary
from core_hooks.check.shape import GDN_VARIANTS, MOE, Shape, read_shape
from core_hooks.check.stages import chunk_sizes, chunks_in_flight
from core_hooks.upstream.tree import read

GIB = 2**30
_GEMM_WORKSPACE = 32 * 2**20
_RECOMPUTE = "model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1"

# Each of these changes what is stored, or where, in a way that is not counted.
_UNCOUNTED = """
    model.enable_mhc_connections model.wide_residual model.moe_latent_size
    model.moe_shortcut_connection model.heterogeneous_block_specs model.freeze_base_model_for_mtp
    model.cpu_offloading model.fine_grained_activation_offloading model.moe_paged_stash model.fp8_param model.fp4_param
    ddp.use_megatron_fsdp dist.use_torch_fsdp2 validation.skip_train
"""


def estimate_memory(
    config: Config, world_size: int, revise: Revise = lambda stock: stock, provider: ModelProvider | None = None
) -> dict[str, Any] | None:
    """For a config that Bridge has resolved. None for what cannot be counted.

    `weights`, `gradients`, `optimizer`, `activations`, `logits`, `other` and their `total` are GiB. `parameters` and
    `trainable_parameters` count the whole model. Where `vocabulary` is None, all leave out embeddings and logits.
    """
    shape = read_shape(config.model, provider)
    if shape is None or not _countable(config, shape, bool(provider and provider.mixers)):
        return None
    parallel = Parallel.of(config.model, world_size)
    sizes, vocabulary = chunk_sizes(shape, parallel), padded_vocabulary(config)
    if sizes is None or not (parallel.dp and parallel.expert_dp):
        return None

    chunks = [decoder_layers(shape.layers[start:end]) for start, end in pairwise(accumulate(sizes, initial=0))]
    parameters = Parameters(shape, config.peft, parallel, vocabulary or 0)
    ranks = [_rank(config, parameters, revise, rank, chunks[rank :: parallel.pp]) for rank in range(parallel.pp)]
    fullest = max(ranks, key=lambda parts: sum(parts.values()))
    whole = replace(parameters, parallel=WHOLE).of_stage(_blocks(chunks), first=True, last=True)
    return {
        **{name: size / GIB for name, size in fullest.items()},
        "total": sum(fullest.values()) / GIB,
        "parameters": sum(group.count for group in whole),
        "trainable_parameters": sum(group.count for group in whole if group.trainable),
        "vocabulary": vocabulary,
    }


def ways_to_save_memory(config: Config) -> str:
    model = config.model
    if (budget := model.max_seqlen_per_dp_cp_rank or 0) * model.context_parallel_size > model.seq_length:
        message = f"Lower max_tokens_per_gpu from {budget}, or spread the model over more GPUs."
    else:
        message = "Shorten the rows, lower train.micro_batch_size, or spread the model over more GPUs."
    if model.recompute_granularity != "full" or model.recompute_method == "block":
        graphs = model.cuda_graph_impl not in ("none", "full_iteration")  # Core refuses the pair
        message += f" Or turn on recompute: {_RECOMPUTE}{' model.cuda_graph_impl=none' if graphs else ''}."
    return message


def _rank(
    config: Config, parameters: Parameters, revise: Revise, rank: int, chunks: Sequence[Sequence[Layer]]
) -> dict[str, float]:
    """Bytes on one pipeline rank. The peak is at the loss, in a block's backward pass or in the optimizer's step."""
    model, shape, parallel = config.model, parameters.shape, parameters.parallel
    first, last = rank == 0, rank == parallel.pp - 1
    state = state_bytes(config, parallel, parameters.of_stage(_blocks(chunks), first=first, last=last))

    row, train = _row_tokens(config, parallel), config.train
    tokens = revise(Footprint("micro_batch", row * train.micro_batch_size / parallel.cp)).tokens
    micro_batches = (train.global_batch_size or 0) // (train.micro_batch_size * parallel.dp) or parallel.pp
    in_flight = chunks_in_flight(parallel, rank, micro_batches, model.microbatch_group_size_per_vp_stage)
    activations = Activations(shape, config.peft, parallel, revise, tokens, row)
    footprints = [chunk_footprint(activations, chunk) for chunk in chunks]
    kept = in_flight * sum(each.kept for each in footprints) / len(chunks)
    loss = revise(Footprint("loss", tokens, _loss_terms(activations, parameters))).kept
    others = loss.get("weight_gradient", 0)
    logits = (sum(loss.values()) - others) * last
    if last:
        footprints.append(head_footprint(activations))
        kept += footprints[-1].kept
    working = max(each.working for each in footprints)

    at_loss = tokens * (kept + logits)
    peak = max(at_loss, tokens * (kept + working), state.during_step)
    return {
        "weights": state.weights,
        "gradients": state.gradients,
        "optimizer": state.optimizer,
        "activations": tokens * kept,
        "logits": tokens * logits,
        "other": peak - at_loss + _workspaces(parameters, _blocks(chunks)) + tokens * others * (first or last),
    }


def _loss_terms(activations: Activations, parameters: Parameters) -> dict[str, float]:
    """Beside the logits, the output layer or the embedding has a stand-in for its weight's gradient."""
    weight = activations.shape.model.hidden_size * parameters.vocabulary * activations.element / activations.parallel.tp
    stand_in = weight / activations.tokens if parameters.peft is None else 0
    logits = parameters.vocabulary * activations.element / activations.parallel.tp
    softmax = logit_bytes(activations, parameters.vocabulary) - logits
    return {"logits": logits, "softmax": softmax, "weight_gradient": stand_in}


def _workspaces(parameters: Parameters, blocks: Sequence[Block]) -> float:
    """cuBLAS's workspaces, and a stand-in gradient for each shape of weight, which Transformer Engine caches."""
    shape, parallel, model = parameters.shape, parameters.parallel, parameters.shape.model
    # PyTorch has one for each pass. Transformer Engine has one, and four more for grouped products.
    total = _GEMM_WORKSPACE * (7 if MOE in shape.symbols else 3)
    if parameters.peft is not None:
        return total
    shapes = {
        (each.inputs, each.outputs, parallel.etp if each.experts else parallel.tp)
        for block in blocks
        for each in linears(shape, block)
    }
    return total + model.params_dtype.itemsize * sum(inputs * outputs / ranks for inputs, outputs, ranks in shapes)


def _blocks(chunks: Sequence[Sequence[Layer]]) -> list[Block]:
    return [block for chunk in chunks for layer in chunk for block in layer]


def _row_tokens(config: Config, parallel: Parallel) -> int:
    """The longest row of a micro-batch, before context parallelism splits it."""
    model = config.model
    if model.sequence_packing_scheduler:
        return model.max_seqlen_per_dp_cp_rank * parallel.cp
    packed = read(config.dataset, "offline_packing_specs.packed_sequence_size") or 0
    return packed if packed > 0 else read(config.dataset, "seq_length") or model.seq_length


def _countable(config: Config, shape: Shape, has_own_mixers: bool) -> bool:
    model = config.model
    return (
        shape.is_known
        and (model.experimental_attention_variant in (None, *GDN_VARIANTS) or has_own_mixers)
        and model.gtp_weight_remat_size == model.expert_gtp_weight_remat_size == 1
        and config.optimizer.optimizer in ("adam", "sgd")
        and (config.peft is None or is_lora(config.peft))
        and not any(read(config, key) for key in _UNCOUNTED.split())
    )
