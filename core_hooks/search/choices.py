"""List the settings that the search may try. All are execution fields, which do not change convergence."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from core_hooks.api.layout import SIZE_FIELDS, Parallel
from core_hooks.check.layout.batches import divisors
from core_hooks.check.layout.problems import parallel_rules
from core_hooks.config.offload import OFFLOAD_SLOT, OFFLOADS, possible_offloads
from core_hooks.estimate.job import Job
from core_hooks.estimate.speed.cards import gpu_spec
from core_hooks.search.trials import Settings, Trials
from core_hooks.shape.model import Shape
from core_hooks.shape.pipeline import chunk_sizes
from core_hooks.upstream.tree import read

PARALLEL_KEYS = {name: f"model.{SIZE_FIELDS[name]}" for name in ("tp", "pp", "cp", "ep")}
TOKEN_BUDGET = "model.max_seqlen_per_dp_cp_rank"
MICRO_BATCH_SIZE = "train.micro_batch_size"
MICRO_BATCH_KEYS = (TOKEN_BUDGET, MICRO_BATCH_SIZE)
RECOMPUTE_KEYS = tuple(f"model.recompute_{name}" for name in ("granularity", "method", "num_layers", "modules"))
CPU_OFFLOAD = "optimizer.optimizer_cpu_offload"
OFFLOAD_FRACTION = "optimizer.optimizer_offload_fraction"
OFFLOAD_KEYS = (CPU_OFFLOAD, OFFLOAD_FRACTION)

_SEGMENT_LAYERS = "model.recompute_num_layers"
_ETP = f"model.{SIZE_FIELDS['given_etp']}"

_EVEN_PIPELINE_SPLIT = {
    "model.virtual_pipeline_model_parallel_size": None,
    "model.num_layers_in_first_pipeline_stage": None,
    "model.num_layers_in_last_pipeline_stage": None,
    "model.account_for_embedding_in_pipeline_split": False,
    "model.account_for_loss_in_pipeline_split": False,
    "model.pipeline_model_parallel_layout": None,
}
"""These settings clear a recipe's own split of the layers, which holds only for its own PP."""

_MAX_MICRO_BATCH_TOKENS = 32768
"""Rows are added to one rank's micro-batch up to this size, which is far more than it takes to hide CPU overhead."""

_MIN_TOKENS_PER_CP_RANK = 256


def parallel_layouts(trials: Trials, shape: Shape, ranks: int, *, largest_ep_only: bool) -> Iterator[Settings]:
    """Yield the layouts that meet the model's rules and divide the global batch.

    The largest EP leaves the fewest weights on a rank, so it alone is enough to tell whether anything fits.
    """
    config = trials.config
    current = Parallel.of(config.model, ranks)
    rules = parallel_rules(config, shape, current, trials.components.provider, with_pipeline=False)

    def sizes_up_to(name: str, limit: int) -> list[int]:
        current_size = getattr(current, name)
        if PARALLEL_KEYS[name] in trials.fixed:
            return [current_size]
        return [size for size in divisors(ranks) if size <= max(current_size, limit)]

    num_experts = config.model.num_moe_experts or 1
    tp_sizes = sizes_up_to("tp", gpu_spec(trials.machine.hardware).gpus_per_node)
    pp_sizes = [pp for pp in sizes_up_to("pp", len(shape.layers)) if _can_split_layers(trials, shape, pp, ranks)]
    cp_sizes = sizes_up_to("cp", max(1, config.model.seq_length // _MIN_TOKENS_PER_CP_RANK))
    ep_sizes = [ep for ep in sizes_up_to("ep", num_experts) if num_experts % ep == 0]
    etp = current.given_etp if _ETP in trials.fixed or not config.model.num_moe_experts else 1

    for tp, pp, cp in product(tp_sizes, pp_sizes, cp_sizes):
        dp, spare_ranks = divmod(ranks, tp * pp * cp)
        if spare_ranks or config.train.global_batch_size % dp:
            continue
        for ep in reversed(ep_sizes):
            parallel = Parallel(ranks, tp=tp, pp=pp, vp=None, cp=cp, ep=ep, given_etp=etp, sequence_parallel=tp > 1)
            if all(rule.holds(parallel) for rule in rules):
                yield _layout_settings(trials, tp=tp, pp=pp, cp=cp, ep=ep)
                if largest_ep_only:
                    break


def _can_split_layers(trials: Trials, shape: Shape, pp: int, ranks: int) -> bool:
    model = trials.edited_config(_layout_settings(trials, tp=1, pp=pp, cp=1, ep=1)).model
    return chunk_sizes(replace(shape, model=model), Parallel.of(model, ranks)) is not None


def _layout_settings(trials: Trials, *, tp: int, pp: int, cp: int, ep: int) -> Settings:
    """Return the settings for these parallel sizes, and the others that have to change with them."""
    model = trials.config.model
    sizes = {"tp": tp, "pp": pp, "cp": cp, "ep": ep}
    settings: dict[str, Any] = {PARALLEL_KEYS[name]: size for name, size in sizes.items()}
    if tp != model.tensor_model_parallel_size or (tp > 1 and PARALLEL_KEYS["tp"] in trials.fixed):
        settings["model.sequence_parallel"] = tp > 1
    etp_would_follow_tp = tp > 1 and ep == 1
    if model.num_moe_experts and (etp_would_follow_tp or model.expert_tensor_parallel_size):
        # EP shards the experts at a lower cost than ETP.
        settings[_ETP] = 1
    if tp > 1 and trials.config.peft:
        # Under TP, Bridge's adapter on an overlapped shared expert computes wrong values.
        settings["model.moe_shared_expert_overlap"] = False
    if pp != model.pipeline_model_parallel_size or model.pipeline_model_parallel_layout:
        settings |= _EVEN_PIPELINE_SPLIT
    return settings


def micro_batch_settings(trials: Trials, cp: int, rows: int) -> Settings:
    """Return the settings with which a rank processes this many rows at once."""
    config = trials.config
    tokens_per_row = math.ceil(config.model.seq_length / cp)
    if config.model.sequence_packing_scheduler:
        return {TOKEN_BUDGET: rows * tokens_per_row}
    if not read(config.dataset, "enable_offline_packing"):
        return {MICRO_BATCH_SIZE: rows}
    # Each packed row is a micro-batch of its own, but a speedup may merge as many as the token budget holds.
    budget = config.model.max_seqlen_per_dp_cp_rank
    rows_in_budget = max(1, (budget or 0) // tokens_per_row)
    return {TOKEN_BUDGET: budget if rows_in_budget == rows else rows * tokens_per_row}


def larger_micro_batches(trials: Trials, job: Job) -> Iterator[Settings]:
    """Yield micro-batches of several rows. Each divides a rank's batch, and is at least 1.5 times the one before."""
    config = job.config
    parallel = job.parallel
    max_rows = _MAX_MICRO_BATCH_TOKENS * parallel.cp // config.model.seq_length
    previous_rows = 1
    for rows in divisors(config.train.global_batch_size // parallel.dp):
        if 1.5 * previous_rows <= rows <= max_rows:
            previous_rows = rows
            yield micro_batch_settings(trials, parallel.cp, rows)


def recompute_levels(trials: Trials, job: Job) -> list[Settings]:
    """List ways to keep fewer and fewer activations on the GPU, beginning with no recompute and ending in offload."""
    offloads = [] if OFFLOAD_SLOT in trials.fixed else possible_offloads(trials.config)
    model = trials.config.model
    fixed = trials.fixed.intersection(RECOMPUTE_KEYS)
    if fixed == {_SEGMENT_LAYERS} and model.recompute_num_layers and not model.recompute_granularity:
        # A count of layers has a meaning only under full recompute.
        levels = offloadable = [_full_recompute(trials, "uniform", model.recompute_num_layers)]
    elif fixed:
        levels = [{}]
        offloadable = levels if model.recompute_granularity == "full" else []
    else:
        whole = _whole_recompute_levels(trials, job)
        # Longer segments come first, since they recompute the same layers and pin less of the CPU's memory.
        offloadable = whole[::-1]
        must_offload = trials.request.selected(OFFLOAD_SLOT) in OFFLOADS
        levels = offloadable if must_offload else [*_partial_recompute_levels(trials, job), *whole]
    return [*levels, *({**level, OFFLOAD_SLOT: name} for name in offloads for level in offloadable)]


def _partial_recompute_levels(trials: Trials, job: Job) -> list[Settings]:
    """List no recompute, the job's own selective recompute, and full recompute of more and more of each chunk."""
    levels: list[Settings] = [_recompute_settings(None, None, None)]
    if trials.config.model.recompute_granularity == "selective":
        levels.append({})
    chunk_size = max(len(chunk) for stage in job.stages for chunk in stage.chunks)
    multiple = 2 if job.shape.has_paired_layers else 1
    layer_counts = {multiple * math.ceil(chunk_size * quarters / 4 / multiple) for quarters in (1, 2, 3)}
    for count in sorted(layer_counts - {chunk_size}):
        levels.append(_full_recompute(trials, "block", count))
    return levels


def _whole_recompute_levels(trials: Trials, job: Job) -> list[Settings]:
    """Where a mixer and its MLP are two layers, one input for both halves what is kept. MTP needs one for each."""
    can_pair = job.shape.has_paired_layers and not job.shape.mtp_depth
    return [_full_recompute(trials, "uniform", count) for count in ((1, 2) if can_pair else (1,))]


def _full_recompute(trials: Trials, method: str, num_layers: int) -> Settings:
    # Core allows full recompute only without CUDA graphs, or with one graph of the whole iteration.
    graphs = {} if trials.config.model.cuda_graph_impl == "full_iteration" else {"model.cuda_graph_impl": "none"}
    return _recompute_settings("full", method, num_layers) | graphs


def _recompute_settings(granularity: str | None, method: str | None, num_layers: int | None) -> dict[str, Any]:
    return {
        "model.recompute_granularity": granularity,
        "model.recompute_method": method,
        "model.recompute_num_layers": num_layers,
    }


def offload_settings(trials: Trials, fraction: float) -> Settings:
    """Return the settings that move this fraction of the optimizer's state to the CPU."""
    if trials.fixed.intersection(OFFLOAD_KEYS):
        return {}
    if not fraction:
        return {CPU_OFFLOAD: False}
    return {CPU_OFFLOAD: True, OFFLOAD_FRACTION: fraction}


def can_offload(trials: Trials) -> bool:
    """Whether the search may offload the optimizer. Core then keeps its state in FP32, and ignores smaller dtypes."""
    optimizer = trials.config.optimizer
    dtypes = (optimizer.main_params_dtype, optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype)
    is_fp32_adam = optimizer.optimizer == "adam" and all(dtype.itemsize == 4 for dtype in dtypes)
    is_left_open = not trials.fixed.intersection((*OFFLOAD_KEYS, "optimizer.use_precision_aware_optimizer"))
    return is_fp32_adam and is_left_open and optimizer.use_distributed_optimizer and optimizer.decoupled_weight_decay
