"""The settings that belong to a Nemotron-H model, whichever recipe trains it. Bridge sets its routing."""

from core_hooks import Config, ModelConfig


def is_nemotron(model: ModelConfig) -> bool:
    """`model=` or `hf_model=` may have given a recipe another kind of model."""
    return "M" in (getattr(model, "hybrid_layer_pattern", None) or "")


def fusions(model: ModelConfig) -> None:
    """Each is named, since Bridge's defaults depend on what is installed."""
    model.moe_grouped_gemm = model.moe_permute_fusion = model.use_fused_weighted_squared_relu = True
    model.moe_router_fusion = model.moe_shared_expert_overlap = False


def defaults(tokenizer: str | None, config: Config) -> None:
    model = config.model
    config.tokenizer.tokenizer_model = tokenizer  # type: ignore[assignment]  # its default is None too
    fusions(model)
    model.init_method_std = 0.0173
    if model.mtp_num_layers == 1:  # the same layer, but Bridge builds a repeated one even if a recipe turns MTP off
        model.mtp_use_repeated_layer = False
    model.cross_entropy_loss_fusion, model.cross_entropy_fusion_impl = True, "native"
