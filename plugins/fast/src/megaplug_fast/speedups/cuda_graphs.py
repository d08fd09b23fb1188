"""The speedup `cuda_graphs`. No model lists it, since no gain has been measured."""

from core_hooks import Config, Machine, Speedup, Stages, lazy
from megaplug_fast.speedups import rules

EXPERT_ROOM = 1.25
"""Under EP, the experts' graph takes this many times the mean load, or the captured pass's load if that is more."""

_RANDOM = "attention_dropout moe_input_jitter_eps moe_router_force_load_balancing moe_router_force_biased"
"""A captured recomputation does not restore the random state."""


def _unavailable(machine: Machine, config: Config) -> str | None:
    if config.model.cuda_graph_impl != "none":
        return "Megatron's own CUDA graphs are on; set model.cuda_graph_impl=none"
    return (
        rules.needs_gpu(machine)
        or _needs_one_length(config)
        or rules.needs_one(config, "virtual_pipeline_model_parallel_size")
        or rules.needs_plain_context_parallelism(config)
        or rules.refuses(config.model, f"distribute_saved_activations multi_latent_attention {_RANDOM}")
        or rules.refuses(config.mixed_precision, "fp8_dot_product_attention", "mixed_precision")
        or rules.refuses(config.peft, "dropout", "peft")
    )


def _needs_one_length(config: Config) -> str | None:
    dataset = config.dataset
    cause = "it needs rows of one length"
    if config.model.sequence_packing_scheduler:
        is_padded = config.model.pad_packed_seq_alignment == "max"
        return None if is_padded else f"{cause}; set model.pad_packed_seq_alignment=max"
    if getattr(dataset, "enable_in_batch_packing", False):
        return f"{cause}; pack offline"
    if hasattr(dataset, "pad_to_max_length"):
        return None if dataset.pad_to_max_length else f"{cause}; set dataset.pad_to_max_length=true"
    # Only Core's pretraining datasets have this field. They cut their documents to the length.
    return None if hasattr(dataset, "reset_position_ids") else f"{cause}; use dataset=parquet_blend"


def _configure(config: Config) -> None:
    """NCCL would register a captured collective's buffers, which fails with the allocator's expandable segments."""
    config.env_vars.setdefault("NCCL_GRAPH_REGISTER", 0)


SPEEDUP = Speedup(
    name="cuda_graphs",
    summary="Replay the fused layers from CUDA graphs; no gain is measured yet, so auto leaves it out",
    unavailable=_unavailable,
    configure=_configure,
    install=lazy("megaplug_fast.step.graphs:install"),
    notices=lazy("megaplug_fast.step.graphs:notices"),
    stages=Stages(forward=lazy("megaplug_fast.step.graphs:forward")),
    bypasses=("offload",),
)
