"""Estimate the peak of `torch.cuda.max_memory_allocated()` on a run's fullest GPU."""

from typing import Any

from core_hooks.api.footprint import Footprint
from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config
from core_hooks.estimate.job import Job, PipelineStage, blocks_of, read_job
from core_hooks.estimate.memory.activations import ReviseFootprint
from core_hooks.estimate.memory.parameters import SINGLE_RANK, ParameterCounter
from core_hooks.estimate.memory.passes import chunk_activations, embedding_bytes, head_activations, logit_bytes
from core_hooks.estimate.memory.state import state_bytes
from core_hooks.shape.linears import block_linears, deduplicated_layers
from core_hooks.shape.model import MOE
from core_hooks.shape.pipeline import chunks_in_flight

GIB = 2**30
_GEMM_WORKSPACE_BYTES = 32 * 2**20
_FULL_RECOMPUTE = "model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1"


def estimate_memory(
    config: Config,
    world_size: int,
    revise: ReviseFootprint = lambda footprint: footprint,
    provider: ModelProvider | None = None,
) -> dict[str, Any] | None:
    """Estimate the memory for a config that Bridge has resolved. Return None for a job that cannot be estimated.

    `weights`, `gradients`, `optimizer`, `activations`, `logits`, `other` and their `total` are GiB on the GPU. `host`
    is the GiB of CPU memory that one rank offloads to. `parameters` and `trainable_parameters` count
    the whole model. If `vocabulary` is None, all of these leave out the embeddings and the logits.
    """
    job = read_job(config, world_size, revise, provider)
    if job is None:
        return None
    parts = peak_gib_by_part(job)
    counter = ParameterCounter(job.shape, config.peft, SINGLE_RANK, job.vocab_size or 0)
    all_blocks = blocks_of([deduplicated_layers(job.shape.layers, config.peft)])
    all_parameters = counter.count_stage(all_blocks, is_first=True, is_last=True)
    return {
        **parts,
        "total": sum(parts.values()),
        "host": offloaded_gib_per_rank(job),
        "parameters": sum(group.count for group in all_parameters),
        "trainable_parameters": sum(group.count for group in all_parameters if group.is_trainable),
        "vocabulary": job.vocab_size,
    }


def peak_gib_by_part(job: Job) -> dict[str, float]:
    """Break down the peak of the pipeline stage that needs the most memory."""
    peaks = [_stage_peak_bytes(job, stage) for stage in job.stages]
    fullest = max(peaks, key=lambda parts: sum(parts.values()))
    return {name: size / GIB for name, size in fullest.items()}


def offloaded_gib_per_rank(job: Job) -> float:
    """Return the most CPU memory that any rank's offloaded optimizer, embedding and activations take."""

    def offloaded_bytes(stage: PipelineStage) -> float:
        per_token = sum(chunk_activations(job.activations, chunk).offloaded for chunk in stage.chunks)
        per_pass = job.activations.tokens * per_token / len(stage.chunks)
        state = state_bytes(job.config, job.parallel, stage.parameters).offloaded
        return state + per_pass * _passes_in_flight(job, stage)

    return max(map(offloaded_bytes, job.stages)) / GIB


def ways_to_save_memory(config: Config, uses_token_budget: bool) -> str:
    """Advise a user whose activations do not fit."""
    model = config.model
    if uses_token_budget:
        message = (
            f"Lower max_tokens_per_gpu from {model.max_seqlen_per_dp_cp_rank}, or spread the model over more GPUs."
        )
    elif config.train.micro_batch_size > 1:
        message = "Shorten the rows, lower train.micro_batch_size, or spread the model over more GPUs."
    else:
        message = "Shorten the rows, or spread the model over more GPUs."
    if model.recompute_granularity != "full" or model.recompute_method == "block":
        overrides = _FULL_RECOMPUTE
        if model.cuda_graph_impl not in ("none", "full_iteration"):
            # Core refuses full recompute together with CUDA graphs of single layers.
            overrides += " model.cuda_graph_impl=none"
        message += f" Or turn on recompute: {overrides}."
    return message


def _stage_peak_bytes(job: Job, stage: PipelineStage) -> dict[str, float]:
    """Break down a stage's peak, which is at the loss, in a block's backward pass or in the optimizer step."""
    activations = job.activations
    tokens = activations.tokens
    state = state_bytes(job.config, job.parallel, stage.parameters)

    # `kept`, `working`, `logits` and `dummy_gradient` are bytes per token.
    chunks = [chunk_activations(activations, chunk) for chunk in stage.chunks]
    kept = sum(chunk.kept for chunk in chunks) / len(chunks) * _passes_in_flight(job, stage)
    if stage.rank == 0:
        kept += embedding_bytes(activations)
    backward = Footprint("backward", tokens, working={"layers": max(chunk.working for chunk in chunks)})
    backward = activations.revise(backward)
    working = sum(backward.working.values())
    kept += sum(backward.kept.values()) * _passes_in_flight(job, stage)
    # Where a pool holds the activations, the optimizer's step cannot reuse their memory either.
    during_step = state.during_step + (tokens * kept if backward.kept else 0)
    loss_terms = activations.revise(Footprint("loss", tokens, _loss_terms(job))).kept
    dummy_gradient = loss_terms.get("weight_gradient", 0)
    logits = 0.0
    if stage.is_last:
        head = head_activations(activations)
        kept += head.kept
        working = max(working, head.working)
        logits = sum(loss_terms.values()) - dummy_gradient

    at_loss = tokens * (kept + logits)
    peak = max(at_loss, tokens * (kept + working), during_step)
    other = peak - at_loss + _workspace_bytes(job, stage)
    if stage.rank == 0 or stage.is_last:
        other += tokens * dummy_gradient
    return {
        "weights": state.weights,
        "gradients": state.gradients,
        "optimizer": state.optimizer,
        "activations": tokens * kept,
        "logits": tokens * logits,
        "other": other,
    }


def _passes_in_flight(job: Job, stage: PipelineStage) -> int:
    train = job.config.train
    parallel = job.parallel
    micro_batches = (train.global_batch_size or 0) // (train.micro_batch_size * parallel.dp) or parallel.pp
    group_size = job.config.model.microbatch_group_size_per_vp_stage or parallel.pp
    return chunks_in_flight(parallel, stage.rank, micro_batches, group_size)


def _loss_terms(job: Job) -> dict[str, float]:
    """Return the bytes per token at the loss."""
    activations = job.activations
    vocab_size = job.vocab_size or 0
    logits = vocab_size * activations.element_size / job.parallel.tp
    dummy_gradient = 0.0
    if job.config.peft is None:
        # A trained output layer or embedding also allocates a dummy gradient of its weight's size.
        dummy_gradient = job.shape.model.hidden_size * logits / activations.tokens
    softmax = logit_bytes(activations, vocab_size) - logits
    return {"logits": logits, "softmax": softmax, "weight_gradient": dummy_gradient}


def _workspace_bytes(job: Job, stage: PipelineStage) -> float:
    """Count cuBLAS's workspaces, and the dummy gradient that Transformer Engine caches for each shape of weight."""
    shape = job.shape
    parallel = job.parallel
    # PyTorch has a workspace for each of the two passes. Transformer Engine has one, and four more for grouped GEMMs.
    workspaces = _GEMM_WORKSPACE_BYTES * (7 if MOE in shape.symbols else 3)
    if job.config.peft is not None:
        return workspaces
    weight_shapes = {
        (linear.in_features, linear.out_features, linear.shards(parallel))
        for block in set(blocks_of(stage.chunks))
        for linear in block_linears(shape, block)
    }
    elements = sum(in_features * out_features / shards for in_features, out_features, shards in weight_shapes)
    return workspaces + job.activations.element_size * elements
