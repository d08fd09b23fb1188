"""The speedup `cuda_graphs`."""

from dataclasses import replace

from core_hooks import Config, Footprint, Machine, Speedup, Stages, Work, lazy
from megaplug_fast.speedups import layer, rules, whole_decoder

EXPERT_ROOM = 1.25
"""Under EP, the experts' graph takes this many times the mean load, or the captured pass's load if that is more."""

_RANDOM = "attention_dropout moe_input_jitter_eps moe_router_force_load_balancing moe_router_force_biased"
"""A captured recomputation does not restore the random state."""

_STEP_SECONDS = 1e-3
"""A branch with a step between its graphs has about this much CPU overhead in a forward and a backward pass."""


def _unavailable(machine: Machine, config: Config) -> str | None:
    if config.model.cuda_graph_impl != "none":
        return "Megatron's own CUDA graphs are on; set model.cuda_graph_impl=none"
    return (
        rules.needs_gpu(machine)
        or _needs_one_length(config)
        or rules.needs_one(config, "virtual_pipeline_model_parallel_size")
        or rules.refuses(config.model, f"distribute_saved_activations {_RANDOM}")
        or rules.refuses(config.mixed_precision, "fp8_dot_product_attention", "mixed_precision")
        or rules.refuses(config.peft, "dropout", "peft")
        or whole_decoder.needs_fused_layers(machine, config)
    )


def _needs_one_length(config: Config) -> str | None:
    dataset = config.dataset
    cause = "it needs rows of one length"
    if config.model.sequence_packing_scheduler:
        return _needs_aligned_budget(config)
    if getattr(dataset, "enable_offline_packing", False) and _batch_size_changes(config):
        # Each new number of merged rows would get an eager pass beside the pool of the earlier ones.
        return "it needs one batch size for packed rows"
    if getattr(dataset, "enable_in_batch_packing", False):
        return f"{cause}; pack offline"
    if hasattr(dataset, "pad_to_max_length"):
        return None if dataset.pad_to_max_length else f"{cause}; set dataset.pad_to_max_length=true"
    # Only Core's pretraining datasets have this field. They cut their documents to the length.
    return None if hasattr(dataset, "reset_position_ids") else f"{cause}; use dataset=parquet_blend"


def _needs_aligned_budget(config: Config) -> str | None:
    """`_configure` has Core pad every row to the token budget, which Core then wants aligned."""
    model = config.model
    multiple = 2 * (model.tensor_model_parallel_size if model.sequence_parallel else 1)
    if (model.max_seqlen_per_dp_cp_rank or 0) % multiple:
        return f"it pads the rows to the token budget; make max_tokens_per_gpu a multiple of {multiple}"
    return None


def _batch_size_changes(config: Config) -> bool:
    return bool(config.train.rampup_batch_size or config.train.step_batch_size_schedule)


def _has_run_on_a_gpu(config: Config) -> bool:
    """A capture that fails ends the run. So `auto` keeps to the dispatchers that a GPU has replayed."""
    model = config.model
    if not model.num_moe_experts:
        return True
    dispatcher = model.moe_token_dispatcher_type
    return dispatcher == "alltoall" or (dispatcher != "flex" and model.expert_model_parallel_size == 1)


def _configure(config: Config) -> None:
    # NCCL would register a captured collective's buffers, which fails with the allocator's expandable segments.
    config.env_vars.setdefault("NCCL_GRAPH_REGISTER", 0)
    if config.model.sequence_packing_scheduler:
        config.model.pad_packed_seq_alignment = "max"


def _captures_experts_under_ep(config: Config) -> bool:
    """Adapters, biases and FP8 scales are computed over all rows at once, so they cannot skip a graph's spare rows."""
    has_adapters = any(layer.may_adapt(config.peft, name) for name in ("linear_fc1", "linear_fc2"))
    return not (has_adapters or config.model.add_bias_linear or rules.precision(config).fp8)


def _memory(machine: Machine, config: Config, footprint: Footprint) -> Footprint:
    model = config.model
    kept = dict(footprint.kept)
    if footprint.part == "backward":
        # Nothing else can use the graphs' pool.
        return replace(footprint, kept={**kept, **footprint.working}, working={})
    if footprint.part == "attention":
        # The graph after the kernel reads a copy of its output.
        return whole_decoder.with_copied_output(model, footprint)
    if footprint.part == "moe" and model.expert_model_parallel_size > 1 and _captures_experts_under_ep(config):
        kept |= {name: kept[name] * EXPERT_ROOM for name in ("expert_input", "projection") if name in kept}
    return replace(footprint, kept=kept)


def _work(machine: Machine, config: Config, work: Work) -> Work:
    if work.part in ("loss", "optimizer"):
        return work
    if work.part == "moe" and config.model.expert_model_parallel_size > 1:
        steps = 1 if _captures_experts_under_ep(config) else 3
    else:
        steps = int(work.part in ("attention", "gdn"))
    return replace(work, host={"steps": steps * _STEP_SECONDS})


SPEEDUP = Speedup(
    name="cuda_graphs",
    summary="Replay the fused layers from CUDA graphs",
    unavailable=_unavailable,
    condition=_has_run_on_a_gpu,
    configure=_configure,
    memory=_memory,
    work=_work,
    install=lazy("megaplug_fast.step.graphs:install"),
    notices=lazy("megaplug_fast.step.graphs:notices"),
    stages=Stages(forward=lazy("megaplug_fast.step.graphs:forward")),
    bypasses=("offload",),
)
