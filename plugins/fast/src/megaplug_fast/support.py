"""Why a speedup cannot run. A setting that it would ignore is a reason."""

import os
from collections.abc import Callable
from typing import Any

from core_hooks import Machine, is_packed

type Rule = Callable[[Machine, Any], str | None]

_NOT_FOR_LOSS = """
    use_mup logit_dtype final_logit_softcapping defer_embedding_wgrad_compute overlap_moe_expert_parallel_comm
    mtp_kl_loss_weight fp16_lm_cross_entropy batch_invariant_mode
"""
_NOT_FOR_LAYERS = """
    add_bias_linear hidden_dropout fp32_residual_connection enable_mhc_connections wide_residual
    moe_shortcut_connection cpu_offloading fine_grained_activation_offloading delay_wgrad_compute
    overlap_moe_expert_parallel_comm batch_invariant_mode quant_recipe dynamic_context_parallel
    apply_residual_connection_post_layernorm
"""
_NOT_FOR_ACTIVATIONS = """
    activation_func_clamp_value activation_func_tanh_clamp_scale glu_linear_offset activation_func_fp8_input_store
"""
_NOT_FOR_EXPERTS = """
    moe_latent_size moe_expert_capacity_factor moe_apply_probs_on_input moe_single_grouped_weight moe_num_hash_layers
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size moe_megakernel_backend moe_paged_stash
    moe_virtual_expert_load_balance use_grouped_gemm_for_shared_expert moe_enable_routing_replay moe_layer_recompute
"""
_NOT_FOR_ADAM = """
    use_precision_aware_optimizer optimizer_cpu_offload optimizer_cuda_graph chunked_optimizer_state_offload
    dsa_indexer_clip_grad embedding_min_norm use_layer_wise_distributed_optimizer
"""
_NOT_FOR_ATTENTION = "add_qkv_bias rotary_interleaved no_rope_freq qk_l2_norm multi_latent_attention qk_clip"
_NOT_FOR_SHORT_ATTENTION = """
    attention_dropout window_size attn_logit_softcapping qk_clip log_max_attention_logit multi_latent_attention
    apply_query_key_layer_scaling deterministic_mode batch_invariant_mode
"""
_LAYER_NAMES = {"-": "dense MLP", "G": "GDN", "*": "attention", "M": "Mamba", "E": "MoE"}


def fused_loss(machine: Machine, config: Any) -> str | None:
    if any("output_layer" in name for name in getattr(config.peft, "target_modules", None) or ()):
        return "it does not support an adapter on the output layer; take that out of peft.target_modules"
    if getattr(config.model, "cuda_graph_impl", None) == "full_iteration":
        return (
            "its shapes change with each batch, so it cannot be in a CUDA graph; choose another model.cuda_graph_impl"
        )
    triton = _needs_triton(machine) if machine.hardware.is_gpu else None
    return triton or _needs_plain_gradients(config) or _refuses(config, _NOT_FOR_LOSS)


def host_batch(machine: Machine, config: Any) -> str | None:
    if config.model.sequence_packing_scheduler:
        return "Core's packing scheduler makes the rows on the device; pack offline"
    return _needs_packing(config) or _needs_whole_rows(config)


def short_attention(machine: Machine, config: Any) -> str | None:
    model, precision = config.model, config.mixed_precision or config.model
    if (machine.hardware.capability or (0, 0)) < (8, 0):
        return "it needs an NVIDIA GPU, Ampere or later"
    if not (precision.bf16 or precision.fp16) or precision.fp8:
        return "it needs BF16 or FP16; set mixed_precision=bf16_mixed"
    if model.softmax_type != "vanilla" or model.kv_channels > 256 or model.kv_channels % 8:
        return "it needs a plain softmax and a head size up to 256 that divides by 8"
    layout = _needs_packing(config) or _needs_whole_rows(config) or _needs_eager(config)
    return layout or _refuses(config, _NOT_FOR_SHORT_ATTENTION)


def fused_adam(machine: Machine, config: Any) -> str | None:
    optimizer, precision = config.optimizer, config.mixed_precision or config.model
    if reason := _needs_gpu(machine) or _needs_plain_gradients(config) or _needs_triton(machine):
        return reason
    if optimizer.optimizer != "adam" or not (optimizer.use_distributed_optimizer and optimizer.decoupled_weight_decay):
        return "it needs the distributed optimizer and AdamW"
    if precision.fp16 or precision.fp8 or precision.fp4:
        return "it needs BF16 or FP32"
    reason = _refuses(config, _NOT_FOR_ADAM, "optimizer") or _refuses(config, "mtp_detach_heads")
    return reason or _refuses(config, "log_l2_norm_grad_to_tensorboard", "logger")


def fused_mlp(machine: Machine, config: Any) -> str | None:
    return _layers(machine, config, "-") or _needs_known_activation(config)


def fused_gdn(machine: Machine, config: Any) -> str | None:
    if reason := _layers(machine, config, "G"):
        return reason
    model = config.model
    size = model.linear_key_head_dim
    if size != model.linear_value_head_dim or size & (size - 1) or model.linear_conv_kernel_dim != 4:
        return "it needs key and value heads of one size, a power of two, and a convolution of width 4"
    return None if model.activation_func.__name__ == "silu" else "it needs SiLU"


def fused_attention(machine: Machine, config: Any) -> str | None:
    if reason := _layers(machine, config, "*") or _refuses(config, _NOT_FOR_ATTENTION):
        return reason
    model = config.model
    gated = (bool(model.attention_output_gate), bool(model.qk_layernorm), model.position_embedding_type == "rope")
    if (all(gated) and not model.kv_channels & (model.kv_channels - 1)) or (
        not any(gated) and model.position_embedding_type == "none"
    ):
        return None
    return "it knows attention with a gate, query and key norms and rotary positions, or with none of them"


def fused_mamba(machine: Machine, config: Any) -> str | None:
    return _layers(machine, config, "M")


def fused_experts(machine: Machine, config: Any) -> str | None:
    if reason := _layers(machine, config, "E") or _needs_one(config, "expert_model_parallel_size"):
        return reason
    if reason := _needs_one(config, "expert_tensor_parallel_size"):
        return reason
    if not config.model.moe_grouped_gemm:
        return "it reads the weights of grouped experts; set model.moe_grouped_gemm=true"
    return _needs_known_activation(config) or _refuses(config, _NOT_FOR_EXPERTS)


def fused_products(machine: Machine, config: Any) -> str | None:
    model, precision = config.model, config.mixed_precision or config.model
    if machine.hardware.capability != (9, 0):
        return "its tiles are sized for Hopper alone" if machine.hardware.is_gpu else "it needs an NVIDIA GPU"
    if not precision.bf16:
        return "it needs BF16; set mixed_precision=bf16_mixed"
    if model.hidden_size % 8 or (model.ffn_hidden_size or 0) % 8:
        return "it needs hidden sizes that divide by 8"
    # Its interface for epilogues is young. A machine that is only described has version 9999.
    if not machine.has("quack-kernels", ">=0.6.5") or machine.has("quack-kernels", ">=0.7,<9999"):
        return "quack-kernels 0.6.5 is not installed; pip install 'quack-kernels[cu13]==0.6.5'"
    return _needs_one(config, "tensor_model_parallel_size")


def _layers(machine: Machine, config: Any, symbol: str) -> str | None:
    model, precision = config.model, config.mixed_precision or config.model
    if symbol not in (getattr(model, "hybrid_layer_pattern", None) or ""):
        return f"it needs a hybrid model with {_LAYER_NAMES[symbol]} layers"
    if reason := _needs_gpu(machine):
        return reason
    if machine.hardware.is_gpu and (machine.hardware.capability or (0, 0)) < (9, 0):
        return "its tiles are sized for Hopper and later"
    if config.peft is not None:
        return "it does not support adapters"
    if precision.fp16 or precision.fp8 or precision.fp4 or model.normalization != "RMSNorm":
        return "it needs RMS norms, and BF16 or FP32"
    if model.recompute_granularity == "selective":
        return "it supports full recompute or none; set model.recompute_granularity=full"
    layout = _needs_one(config, "tensor_model_parallel_size") or _needs_whole_rows(config)
    setting = _needs_packing(config) or _needs_eager(config) or _needs_plain_gradients(config)
    return layout or setting or _refuses(config, _NOT_FOR_LAYERS) or _needs_triton(machine)


def _needs_known_activation(config: Any) -> str | None:
    if (config.model.activation_func.__name__, bool(config.model.gated_linear_unit)) not in (
        ("silu", True),
        ("squared_relu", False),
    ):
        return "it knows only SwiGLU and squared ReLU"
    return _refuses(config, _NOT_FOR_ACTIVATIONS)


def _needs_gpu(machine: Machine) -> str | None:
    return None if machine.hardware.is_gpu or os.environ.get("TRITON_INTERPRET") == "1" else "it needs an NVIDIA GPU"


def _needs_triton(machine: Machine) -> str | None:
    found = machine.has("triton", ">=3.4") or machine.has("pytorch-triton", ">=3.4")
    return (
        None if found and machine.has("torch", ">=2.8") else "it needs Triton 3.4 and torch 2.8; run `megaplug setup`"
    )


def _needs_one(config: Any, field: str) -> str | None:
    size = getattr(config.model, field) or 1
    return f"it does not support model.{field}={size}" if size > 1 else None


def _needs_whole_rows(config: Any) -> str | None:
    if (size := config.dist.eval_context_parallel_size or 1) > 1:
        return f"it does not support dist.eval_context_parallel_size={size}"
    return _needs_one(config, "context_parallel_size")


def _needs_packing(config: Any) -> str | None:
    return None if is_packed(config) else "it needs packed rows"


def _needs_eager(config: Any) -> str | None:
    graphs = config.model.cuda_graph_impl != "none"
    return "it does not support CUDA graphs; set model.cuda_graph_impl=none" if graphs else None


def _needs_plain_gradients(config: Any) -> str | None:
    sharded = config.ddp.use_megatron_fsdp or config.dist.use_torch_fsdp2 or config.model.gtp_weight_remat_size > 1
    return "it does not support FSDP or other sharded weights" if sharded else None


def _refuses(config: Any, fields: str, section: str = "model") -> str | None:
    used = [f"{section}.{field}" for field in fields.split() if getattr(getattr(config, section), field, None)]
    return f"it does not support {', '.join(used)}" if used else None
