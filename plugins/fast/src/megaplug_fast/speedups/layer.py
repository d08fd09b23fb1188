"""The requirements and estimates that are common to all speedups that replace a whole branch."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from core_hooks import Config, Footprint, Machine, ModelConfig, Speedup, Work, lazy
from megaplug_fast.activations import activation_of
from megaplug_fast.speedups import architecture, fp8, rules

_REFUSED = """
    hidden_dropout fp32_residual_connection enable_mhc_connections wide_residual
    moe_shortcut_connection cpu_offloading fine_grained_activation_offloading delay_wgrad_compute
    overlap_moe_expert_parallel_comm batch_invariant_mode quant_recipe apply_residual_connection_post_layernorm
    tp_comm_overlap restore_modelopt_state use_kitchen
"""
_REFUSED_IN_ACTIVATIONS = "activation_func_tanh_clamp_scale activation_func_fp8_input_store use_te_activation_func"
_REFUSED_IN_ADAPTERS = "use_transformer_engine_op_fuser"
_LAYER_NAMES = {"-": "dense MLP", "G": "GDN", "*": "attention", "M": "Mamba", "E": "MoE"}


@dataclass(frozen=True)
class LayerKind:
    """Describes one kind of fused layer, and makes its `Speedup`."""

    symbol: str
    """The layer's symbol in `hybrid_layer_pattern`."""
    part: str
    """The layer's name in the estimates of memory and speed."""
    target: str
    """The `Branch` class, as "module:name"."""
    unavailable: Callable[[Config], str | None] = lambda config: None
    """This checks the requirements that only this kind of layer has."""
    recomputed_by: Collection[str] = ()
    """The entries of model.recompute_modules that have the whole layer recomputed."""
    memory: Callable[[Config, Footprint], Footprint] = lambda config, footprint: footprint
    """This removes what Megatron's layer saves and the fused one does not. `_memory` deals with the layer's input."""
    removed_work: Collection[str] = ()
    """The terms of the speed estimate that the fused layer avoids, beside "unfused"."""

    def speedup(self, name: str, summary: str, **fields: Any) -> Speedup:
        return Speedup(
            name=name,
            summary=summary,
            unavailable=self._unavailable,
            memory=self._memory,
            work=lambda machine, config, work: self._work(work),
            install=lazy("megaplug_fast.install.speedup:install", name, self.target, self.recomputed_by),
            kernels=lazy("megaplug_fast.install.speedup:kernels", self.target),
            notices=lazy("megaplug_fast.install.speedup:notices", name, self.target),
            **fields,
        )

    def _unavailable(self, machine: Machine, config: Config) -> str | None:
        return _common_requirements(machine, config, self.symbol) or self.unavailable(config)

    def _memory(self, machine: Machine, config: Config, footprint: Footprint) -> Footprint:
        if footprint.part != self.part:
            return footprint
        footprint = self.memory(config, footprint)
        # The first GEMM's input is saved beside the norm's output only where it is cached as an FP8 transpose.
        if not fp8.saves_transposes(config) or config.model.sequence_parallel or self.part == "moe":
            footprint = footprint.without("first_input")
        if is_recomputed(config.model, self.recomputed_by):
            return replace(footprint, recomputed=frozenset(footprint.kept) - {"norm_input"})
        return replace(footprint, recomputed=frozenset())

    def _work(self, work: Work) -> Work:
        return work.without("unfused", *self.removed_work) if work.part == self.part else work


def is_recomputed(model: ModelConfig, modules: Collection[str]) -> bool:
    """Say whether selective recompute names one of `modules`. Megatron's default is "core_attn"."""
    named = model.recompute_modules or ["core_attn"]
    return model.recompute_granularity == "selective" and any(module in modules for module in named)


def needs_known_activation(config: Config) -> str | None:
    if activation_of(config.model) is None:
        return "it knows only SwiGLU, Gemma's GeGLU, gpt-oss's clamped SwiGLU and squared ReLU"
    return rules.refuses(config.model, _REFUSED_IN_ACTIVATIONS)


def needs_branch_kernels(machine: Machine, config: Config, symbol: str) -> str | None:
    """Require a known model with branches of that symbol, on a machine that runs the Triton kernels."""
    symbols = architecture.branch_symbols(config.model)
    if not symbols:
        return "it does not know the layers of this architecture"
    if symbol == architecture.ATTENTION and config.model.multi_latent_attention:
        return "it does not know latent attention"
    if symbol not in symbols:
        return f"it needs a model with {_LAYER_NAMES[symbol]} layers"
    return rules.needs_gpu(machine) or rules.needs_capability(machine, (8, 0), "Ampere") or rules.needs_triton(machine)


def _common_requirements(machine: Machine, config: Config, symbol: str) -> str | None:
    model = config.model
    precision = rules.precision(config)
    if reason := needs_branch_kernels(machine, config, symbol) or _needs_plain_lora(config.peft):
        return reason
    if precision.fp16 or precision.fp4 or model.normalization != "RMSNorm":
        return "it needs RMS norms, and BF16 or FP32"
    if reason := fp8.needs_supported_fp8(machine, config):
        return reason
    if model.transformer_impl != "transformer_engine":
        return f"it does not support model.transformer_impl={model.transformer_impl}"
    if model.mlp_chunks_for_training > 1 and symbol in (architecture.MLP, architecture.MOE):
        return f"it does not support model.mlp_chunks_for_training={model.mlp_chunks_for_training}"
    if model.add_bias_linear and symbol in "GM":
        return "it does not support model.add_bias_linear"
    if config.comm_overlap and config.comm_overlap.tp_comm_overlap and model.tensor_model_parallel_size > 1:
        return "it does not support comm_overlap.tp_comm_overlap"
    return (
        rules.needs_plain_context_parallelism(config)
        or rules.needs_eager(config)
        or rules.needs_plain_gradients(config)
        or rules.refuses(model, _REFUSED, owner=rules.GPT)
    )


def _needs_plain_lora(peft: Any) -> str | None:
    if peft is None:
        return None
    if type(peft).__name__ != "LoRA":
        return f"it knows the adapters of Bridge's LoRA, not of {type(peft).__name__}"
    if peft.dropout and peft.dropout_position != "pre":
        return f"it does not support peft.dropout_position={peft.dropout_position}"
    return rules.refuses(peft, _REFUSED_IN_ADAPTERS, "peft")


def may_adapt(peft: Any, module: str) -> bool:
    """Say whether modules of that name may get an adapter. Without targets, Bridge adapts every linear layer."""
    if peft is None:
        return False
    return not peft.target_modules or any(module in target for target in peft.target_modules)
