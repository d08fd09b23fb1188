"""The settings that belong to a Qwen3.5 model, whichever recipe trains it."""

from core_hooks import Config, ModelConfig


def is_qwen35(model: ModelConfig) -> bool:
    """`model=` or `hf_model=` may have given a recipe another kind of model."""
    return "G" in (getattr(model, "hybrid_layer_pattern", None) or "")


def routing(model: ModelConfig) -> None:
    if model.num_moe_experts:
        model.moe_router_load_balancing_type, model.moe_aux_loss_coeff = "global_aux_loss", 0.001
        model.moe_router_dtype = "fp32"


def fusions(model: ModelConfig) -> None:
    """Stated in full, since Bridge's defaults depend on what is installed."""
    model.bias_activation_fusion = model.apply_rope_fusion = True
    if model.num_moe_experts:
        model.moe_grouped_gemm = model.moe_permute_fusion = model.moe_router_fusion = True
        model.moe_shared_expert_overlap = False


def gdn_fusions(model: ModelConfig) -> None:
    model.gdn_pre_gated_delta_rule_fusion = model.gdn_gated_output_norm_fusion = True


def defaults(tokenizer: str | None, config: Config) -> None:
    """Those of the recipes for one H100."""
    model = config.model
    config.tokenizer.tokenizer_model = tokenizer  # type: ignore[assignment]  # its default is None too
    routing(model)
    fusions(model)
    gdn_fusions(model)
    model.cross_entropy_loss_fusion, model.cross_entropy_fusion_impl = True, "te"
