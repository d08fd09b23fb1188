"""This plugin's reaches into Bridge's and Core's internals. `branches` also reads the attributes of Core's modules."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core import tensor_parallel, utils
from megatron.core.activation_policy.recompute import checkpointing
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.moe import moe_logging, moe_utils, token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk, MegaplugError, Seam, require_seams

_MOE = "megatron.core.transformer.moe"

_EXPERT_ADAPTERS = Seam(
    "megatron.bridge.peft.utils:_expert_parallel_replicated_params", "finding the experts' adapters only once"
)
_RESET_ROUTERS = Seam(
    "megatron.core.distributed.finalize_model_grads:reset_model_temporary_tensors", "finding the routers only once"
)
_REDUCE_REPLICATED = Seam(
    "megatron.core.distributed.finalize_model_grads:_allreduce_non_tensor_model_parallel_grads",
    "listing the trained parameters only once",
)
EMBEDDING_BACKWARD = Seam(
    "megatron.core.tensor_parallel.layers:EmbeddingWithGradAccumulationFusion.backward",
    "adding only the tokens' rows to the embedding's gradient",
)
ROUTER_FORWARD = Seam(f"{_MOE}.router:TopKRouter.forward", "an auxiliary loss for each merged row")
_LAYER_FORWARDS = "replacing a layer's forward pass with a fused one"
TRANSFORMER_LAYER_FORWARD = Seam(
    "megatron.core.transformer.transformer_layer:TransformerLayer.forward", _LAYER_FORWARDS
)
MAMBA_LAYER_FORWARD = Seam("megatron.core.ssm.mamba_layer:MambaLayer.forward", _LAYER_FORWARDS)
_GPT_LAYER = "megatron.core.transformer.transformer_layer:TransformerLayer"
ATTENTION_BRANCH_FORWARD = Seam(f"{_GPT_LAYER}._forward_attention", "fusing the attention of a GPT layer")
MLP_BRANCH_FORWARD = Seam(f"{_GPT_LAYER}._forward_mlp", "fusing the MLP or the MoE of a GPT layer")
_GEMMA_LOCAL_LAYER = Seam("megatron.bridge.models.gemma.gemma3_provider:_is_local_attn_layer", "Gemma 3's two RoPEs")
ATTENTION_FORWARD = Seam(
    "megatron.core.extensions.transformer_engine:TEDotProductAttention.forward",
    "another attention kernel for short samples",
    check_at_start=False,
)

# These are read or imitated, and not patched.
_READ = (
    Seam("megatron.bridge.models.common.te_layers:TERowParallelLinearLayerNorm", "finding post-norms"),
    Seam("megatron.bridge.peft.utils:ParallelLinearAdapter.forward", "computing adapters and their dropout"),
    Seam("megatron.core.transformer.attention:Attention.forward_pre_attn_and_core_attn", "fused attention"),
    Seam(f"{_MOE}.experts:TEGroupedMLP._apply_bias", "the experts' biases"),
    Seam(f"{_MOE}.moe_utils:group_limited_topk", "routing within groups of experts"),
    Seam("megatron.bridge.peft.lora_layers:LoRALinear", "finding adapters"),
    Seam("megatron.core.activation_policy.recompute.checkpointing:is_checkpointing", "knowing a recomputation"),
    Seam("megatron.core.models.hybrid.hybrid_block:HybridStack", "finding the layers"),
    Seam("megatron.core.pipeline_parallel.schedules:forward_step_calc_loss", "knowing each loss's gradient early"),
    Seam("megatron.core.ssm.gated_delta_net.common:get_parameter_local_cp", "GDN under context parallelism"),
    Seam("megatron.core.ssm.mamba_mixer:MambaMixer._ssm_training", "Mamba between its projections"),
    Seam(f"{_MOE}.moe_logging:get_moe_metrics_tracker", "logging the auxiliary loss"),
    Seam(f"{_MOE}.moe_utils:MoEAuxLossAutoScaler.main_loss_backward_scale", "the auxiliary loss's gradient"),
    Seam(f"{_MOE}.router:TopKRouter._get_metric_layer_number", "logging the auxiliary loss"),
    Seam(f"{_MOE}.router:TopKRouter._maintain_float32_expert_bias", "routing with an expert bias"),
    Seam(f"{_MOE}.token_dispatcher:MoEAlltoAllTokenDispatcher.token_dispatch", "sending rows that are already sorted"),
    Seam("megatron.core.transformer.module:MegatronModule.set_is_first_microbatch", "casting weights once a step"),
    Seam("megatron.core.utils:ensure_params_ready", "reading weights whose modules do not run"),
)


def check() -> None:
    require_seams("megaplug-fast", [*Seam.declared_in(__name__), *_READ])


def unwrap(model: Any) -> Any:
    return utils.unwrap_model(model)


def wait_for_parameters(weights: Any) -> None:
    """With `ddp.overlap_param_gather`, Core waits for a weight's all-gather only when its own module is called."""
    utils.ensure_params_ready(weights)


def loss_scale(config: TransformerConfig, loss_mask: Tensor, micro_batches: int) -> Tensor:
    """Return what Core's schedule will multiply this micro-batch's summed loss by."""
    scale = loss_mask.new_ones(1)
    if not config.calculate_per_token_loss:
        scale = scale / loss_mask.sum().int().clamp(min=1) / micro_batches
    return config.grad_scale_func(scale) if config.grad_scale_func else scale


def check_output_layer(chunk: Chunk) -> None:
    layer = chunk.output_layer
    is_plain = type(layer).forward is tensor_parallel.ColumnParallelLinear.forward and layer.bias is None
    if not (is_plain and "output_processor" in inspect.signature(chunk.forward).parameters):
        raise MegaplugError(
            f"fused_loss does not know the output layer of {type(chunk).__name__}, a {type(layer).__name__}. "
            "Set speedups=none, or name the others."
        )


def keep_tied_embedding_gradient(chunk: Chunk) -> None:
    """Keep Core from dropping the embedding's share of a tied weight's gradient.

    The fused head marks that gradient as already added to `main_grad`. Core then ignores what autograd brings for the
    weight, unless `zero_out_wgrad` is set. The embedding's share comes through autograd, except where the embedding
    adds its own rows in place.
    """
    config = chunk.config
    if chunk.share_embeddings_and_output_weights:
        in_place = config.gradient_accumulation_fusion and not config.deterministic_mode
        chunk.shared_embedding_or_output_weight().zero_out_wgrad = not in_place  # type: ignore[attr-defined]


def gather_for_head(hidden: Tensor, layer: ColumnParallelLinear) -> Tensor:
    """Give every TP rank the whole sequence. The backward pass adds up the ranks' gradients."""
    if layer.sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=layer.tp_group)
    return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=layer.tp_group)


def core_attentions(chunk: Chunk) -> list[Any]:
    """Return the self-attentions' kernel modules, except any whose class adds to what Transformer Engine computes."""
    from megatron.core.transformer.attention import SelfAttention
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention

    cores = [each.core_attention for each in chunk.modules() if isinstance(each, SelfAttention | MLASelfAttention)]
    return [core for core in cores if type(core).forward is ATTENTION_FORWARD.get()]


def sliding_window(core_attention: Any) -> int | None:
    """Return how many earlier tokens a query sees, or None for all. Transformer Engine writes that as -1."""
    before, _ = core_attention.window_size or (-1, 0)
    return before if before >= 0 else None


def rope_of(attention: Any) -> tuple[int | None, float]:
    """Return which of the stacked RoPE angles are this layer's, and YaRN's factor. Only Gemma 3 stacks them."""
    which = None
    if type(attention).__name__ == "Gemma3SelfAttention":
        is_local = _GEMMA_LOCAL_LAYER.get()(attention.layer_number, attention.config.interleaved_attn_pattern)
        which = 0 if is_local else 1
    return which, attention._yarn_concentration_factor


def post_norm_of(linear: Any) -> Any:
    """Return the norm that follows this linear layer in Gemma 3, or None."""
    return getattr(unwrap_adapter(linear)[0], "post_layernorm", None)


def has_post_norm_before_adapter(branch: Any) -> bool:
    """Say whether a linear layer of this attention or MLP still applies its post-norm itself, as Bridge's does.

    The host replaces that layer's `forward`, except in a run that began without this correction.
    """
    linears = [module for module in branch.modules() if type(module).__name__ == "TERowParallelLinearLayerNorm"]
    return any("forward" not in vars(linear) for linear in linears)


def viewless(output: Tensor) -> Tensor:
    """Core's pipeline schedule frees a stage's output once it is sent, and refuses a view."""
    return utils.make_viewless_tensor(output, requires_grad=output.requires_grad, keep_graph=True)


def hybrid_layers(chunk: Chunk) -> list[Any]:
    """Return the layers of a `HybridModel`, MTP's included. Another model has none."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack

    stacks = [module for module in chunk.modules() if isinstance(module, HybridStack)]
    return [layer for stack in stacks for layer in stack.layers]


def gpt_layers(chunk: Chunk) -> list[Any]:
    """Return the layers of a `GPTModel`, MTP's included. Another model has none."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer.transformer_layer import TransformerLayer

    if not isinstance(chunk, GPTModel):
        return []
    return [module for module in chunk.modules() if type(module) is TransformerLayer]


def is_checkpointing(config: TransformerConfig) -> bool:
    """Return True in both forward passes of an activation checkpoint. In FP8, Transformer Engine makes those."""
    if config.fp8:
        from transformer_engine.pytorch import distributed

        if distributed._IN_ACTIVATION_RECOMPUTE_REGION:
            return True
    return checkpointing.is_checkpointing()


def checkpoint(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run `function` in an activation checkpoint."""
    if not x.requires_grad:
        # The output of frozen embeddings needs no gradient, and Core would then skip the whole backward pass.
        x = x.detach().requires_grad_()
    return tensor_parallel.checkpoint(function, False, x)


def unwrap_adapter(module: Any) -> tuple[Any, Any]:
    """Return Core's linear layer, and Bridge's adapter on it. That is None if there is none, or if it is disabled."""
    from megatron.bridge.peft.lora_layers import LoRALinear

    if not isinstance(module, LoRALinear):
        return module, None
    return module.to_wrap, module.adapter if module._adapter_enabled else None


def adapter_switches(branch: Any) -> Callable[[], tuple[bool, ...]]:
    """Return a function that says which of a branch's adapters are enabled now. `peft.disable_adapter` changes that."""
    from megatron.bridge.peft.lora_layers import LoRALinear

    wrappers = [module for module in branch.modules() if isinstance(module, LoRALinear)]
    return lambda: tuple(wrapper._adapter_enabled for wrapper in wrappers)


def overlaps_grad_reduce(model: Any) -> bool:
    """Return whether `ddp.overlap_grad_reduce` is in force. Only then does Bridge set `no_sync_func`.

    `model` is the wrapped chunk that a step is given. The chunk itself may hold a copy of the config without it.
    """
    return utils.get_model_config(model).no_sync_func is not None


def fp8_is_on() -> bool:
    """Ask this inside a layer's forward pass. Core turns FP8 off for the layers that the recipe leaves in BF16."""
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    return FP8GlobalStateManager.is_fp8_enabled()


def take_first_microbatch(linear: Any) -> bool:
    """Under FP8, Core's schedule flags each linear layer at the start of a step, and the layer clears the flag."""
    is_first = linear.is_first_microbatch
    # This avoids `Module.__setattr__`, which is slow.
    linear.__dict__["is_first_microbatch"] = False
    return is_first


def gather_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)


def gather_columns(x: Tensor, group: ProcessGroup) -> Tensor:
    return tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(x, group=group)


def cp_shard(parameter: Tensor, group: ProcessGroup, widths: list[int] | None = None) -> Tensor:
    """Return this CP rank's heads of a GDN parameter. With `widths`, each part of that width is sharded apart."""
    from megatron.core.ssm.gated_delta_net.common import get_parameter_local_cp

    return get_parameter_local_cp(parameter, 0, group, widths)


def plain_dispatcher_kind(dispatcher: Any) -> str | None:
    """Return which of Core's two plain dispatchers it is. Return None for any other, or for one that was patched."""
    kinds: dict[type, str] = {
        token_dispatcher.MoEAlltoAllTokenDispatcher: "alltoall",
        token_dispatcher.MoEAllGatherTokenDispatcher: "allgather",
    }
    is_patched = any(callable(value) for value in vars(dispatcher).values())
    return None if is_patched else kinds.get(type(dispatcher))


def set_splits(dispatcher: Any, sent: list[int], received: list[int]) -> None:
    """Tell Core's all-to-all dispatcher how many rows go to each rank and come from each. It need not count them."""
    dispatcher.input_splits = sent
    dispatcher.output_splits = received
    dispatcher.tokens_per_expert = None


def routers(chunk: Chunk) -> list[Any]:
    from megatron.core.transformer.moe.router import Router

    return [module for module in chunk.modules() if isinstance(module, Router)]


def wrap_searches(
    expert_adapters: Callable[..., Any], reset_routers: Callable[..., None], reduce_replicated: Callable[..., None]
) -> None:
    """Each wrapper gets Megatron's own function first. They stay for good, since they run after the forward step."""
    _EXPERT_ADAPTERS.replace(partial(expert_adapters, _EXPERT_ADAPTERS.get()))
    _RESET_ROUTERS.replace(partial(reset_routers, _RESET_ROUTERS.get()))
    _REDUCE_REPLICATED.replace(partial(reduce_replicated, _REDUCE_REPLICATED.get()))


def expert_bias(router: Any) -> Tensor | None:
    router._maintain_float32_expert_bias()
    return router.expert_bias


def aux_loss_scale() -> Tensor | float:
    """Return what Core's schedule multiplies the auxiliary losses by. It is known only after the forward pass."""
    scale = moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale
    return 1 if scale is None else scale


def log_aux_loss(router: Any, name: str, value: Tensor, group: ProcessGroup, needs_dp_avg: bool) -> None:
    layers = router.config.num_layers + (router.config.mtp_num_layers or 0)
    layer_number = router._get_metric_layer_number()
    tracker = moe_logging.get_moe_metrics_tracker()
    tracker.record(name, value, layer_number, layers, reduce_group=group, needs_dp_avg=needs_dp_avg)
