"""The toy form of a model config, for rehearsals.

The counts of attention heads, Mamba heads and Mamba groups stay, and only their sizes fall. So the toy
is split over TP and CP ranks as the real model is, shared KV heads and repeated groups included.
"""

import math

from core_hooks import Config, ModelConfig

_WIDTHS = {
    "hidden_size": 64,
    "kv_channels": 8,
    "mamba_head_dim": 4,
    "mamba_state_dim": 8,
    "mamba_chunk_size": 32,  # so that short rows still pass a state from chunk to chunk
    "ffn_hidden_size": 64,
    "moe_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "moe_latent_size": 32,
}
_EXPERTS = 16


def shrink(config: Config) -> None:
    model = config.model
    for name, width in _WIDTHS.items():
        if real := getattr(model, name):
            setattr(model, name, min(real, width))
    _fewer_experts(model)
    _fewer_layers(model)


def _fewer_experts(model: ModelConfig) -> None:
    if not model.num_moe_experts:
        return
    groups = model.moe_router_num_groups or 1
    step = math.lcm(_EXPERTS, model.expert_model_parallel_size, 2 * groups)
    # The router must still have a choice within the groups that it picks.
    least = model.moe_router_topk * groups // (model.moe_router_group_topk or groups) + 1
    model.num_moe_experts = min(model.num_moe_experts, step * math.ceil(least / step))


def _fewer_layers(model: ModelConfig) -> None:
    """One layer of each kind on every pipeline stage, so that any stage which loses the pack boundaries shows."""
    main, separator, mtp = model.hybrid_layer_pattern.partition("/")
    stage = "".join(dict.fromkeys(main.replace("|", "")))
    cut, stages = ("|", main.count("|") + 1) if "|" in main else ("", model.pipeline_model_parallel_size)
    model.hybrid_layer_pattern = cut.join([stage] * stages) + separator + mtp
    model.num_layers = len(stage) * stages
    for name in ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"):
        if getattr(model, name) is not None:
            setattr(model, name, len(stage))
    if model.recompute_num_layers:
        model.recompute_num_layers = min(model.recompute_num_layers, len(stage))
