"""Where this plugin reaches into Bridge's or Core's internals, apart from the attributes that `layers` reads."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.bridge.training import gpt_step
from megatron.core import num_microbatches_calculator, tensor_parallel, utils
from megatron.core.activation_policy.recompute import checkpointing
from megatron.core.models.gpt import gpt_model
from megatron.core.models.hybrid import hybrid_model
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer import optimizer as core_optimizer
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.moe import moe_logging, moe_utils, token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk, MegaplugError, Seam, require_seams

_MOE, _BUFFERS = "megatron.core.transformer.moe", "megatron.core.distributed.param_and_grad_buffer"
_FINALIZE = "megatron.core.distributed.finalize_model_grads"

SEAMS = (
    Seam("megatron.bridge.peft.lora_layers:LoRALinear", "finding adapters"),
    Seam("megatron.bridge.peft.utils:_expert_parallel_replicated_params", "finding the experts' adapters once"),
    Seam("megatron.bridge.training.gpt_step:get_batch_from_iterator", "reading a batch while it is on the host"),
    Seam("megatron.bridge.training.gpt_step:get_packed_seq_params", "numbering samples on the host"),
    Seam("megatron.core.activation_policy.recompute.checkpointing:is_checkpointing", "knowing a recomputation"),
    Seam(f"{_FINALIZE}:reset_model_temporary_tensors", "finding the routers once"),
    Seam(f"{_BUFFERS}:_ParamAndGradBucketGroup._post_param_sync", "less host work after gathering the weights"),
    Seam("megatron.core.models.gpt.gpt_model:process_mtp_loss", "the MTP loss without logits"),
    Seam("megatron.core.models.hybrid.hybrid_model:process_mtp_loss", "the MTP loss without logits"),
    Seam("megatron.core.models.hybrid.hybrid_block:HybridStack", "finding the layers"),
    Seam("megatron.core.optimizer.optimizer:clip_grad_by_total_norm_fp32", "clipping inside the update"),
    Seam("megatron.core.optimizer:DistributedOptimizer._copy_main_params_to_model_params", "copying inside it"),
    Seam("megatron.core.ssm.gated_delta_net.common:get_parameter_local_cp", "GDN under context parallelism"),
    Seam("megatron.core.ssm.mamba_mixer:MambaMixer._ssm_training", "Mamba between its projections"),
    Seam("megatron.core.tensor_parallel.layers:EmbeddingWithGradAccumulationFusion", "tied embeddings"),
    Seam(f"{_MOE}.moe_logging:get_moe_metrics_tracker", "logging the auxiliary loss"),
    Seam(f"{_MOE}.moe_utils:MoEAuxLossAutoScaler.main_loss_backward_scale", "the auxiliary loss's gradient"),
    Seam(f"{_MOE}.router:TopKRouter._get_metric_layer_number", "logging the auxiliary loss"),
    Seam(f"{_MOE}.router:TopKRouter._maintain_float32_expert_bias", "routing with an expert bias"),
    Seam(f"{_MOE}.token_dispatcher:MoEAlltoAllTokenDispatcher.token_dispatch", "sending rows that are already sorted"),
    Seam("megatron.core.transformer.module:MegatronModule.set_is_first_microbatch", "rounding weights once a step"),
    Seam("megatron.core.utils:ensure_params_ready", "reading weights whose modules do not run"),
)


def check() -> None:
    require_seams("megaplug-fast", SEAMS)


def unwrap(model: Any) -> Any:
    return utils.unwrap_model(model)


def wait_for(weights: Any) -> None:
    """With `ddp.overlap_param_gather`, a weight is complete only once its own module is called."""
    utils.ensure_params_ready(weights)


def micro_batches() -> int:
    return num_microbatches_calculator.get_num_microbatches()


def loss_factor(config: TransformerConfig, mask: Tensor, micro_batches: int) -> Tensor:
    """What Core's schedule will multiply this micro-batch's summed loss by."""
    factor = mask.new_ones(1)
    if not config.calculate_per_token_loss:
        factor = factor / mask.sum().int().clamp(min=1) / micro_batches
    return config.grad_scale_func(factor) if config.grad_scale_func else factor


def check_output_layer(chunk: Chunk) -> None:
    layer = chunk.output_layer
    plain = type(layer).forward is tensor_parallel.ColumnParallelLinear.forward and layer.bias is None
    if not (plain and "output_processor" in inspect.signature(chunk.forward).parameters):
        raise MegaplugError(
            f"fused_loss does not know the output layer of {type(chunk).__name__}, a {type(layer).__name__}. "
            "Set speedups=none, or name the others."
        )


def keep_tied_embedding_gradient(chunk: Chunk) -> None:
    """The fused loss marks a tied weight's gradient as added, and Core then drops any that autograd brings for it,
    unless `zero_out_wgrad` is set. The embedding's comes that way, except where it adds its own few rows in place."""
    config = chunk.config
    if chunk.share_embeddings_and_output_weights:
        in_place = config.gradient_accumulation_fusion and not config.deterministic_mode
        chunk.shared_embedding_or_output_weight().zero_out_wgrad = not in_place


def to_all_tensor_ranks(hidden: Tensor, layer: ColumnParallelLinear) -> Tensor:
    """The whole sequence. The backward pass adds up the ranks' gradients."""
    if layer.sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=layer.tp_group)
    return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=layer.tp_group)


@contextlib.contextmanager
def _wrapped(module: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    stock = getattr(module, name)
    setattr(module, name, partial(wrapper, stock))
    try:
        yield
    finally:
        setattr(module, name, stock)


def watching(note: Callable[[dict[str, Any]], None]) -> contextlib.AbstractContextManager[None]:
    """Show `note` the step's batch as it is on the host, before any rank's share is cut out of it."""

    def fetch(stock: Callable[..., Any], batches: Iterator[Any], *rest: Any, **options: Any) -> Any:
        note(batch := next(batches))
        return stock(iter([batch]), *rest, **options)

    return _wrapped(gpt_step, "get_batch_from_iterator", fetch)


def packing_by(build: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Have `build(stock, metadata)` make the step's `PackedSeqParams`."""
    return _wrapped(gpt_step, "get_packed_seq_params", build)


@contextlib.contextmanager
def mtp_losses_by(losses: Callable[..., tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Have `losses(layer, weight, hidden, labels)` give each MTP depth's losses and predictions.

    Core computes logits and then their loss; here the hidden states pass between the two instead.
    """

    def process(stock: Callable[..., Tensor], *, output_layer: Any, **arguments: Any) -> Tensor:
        def postponed(hidden: Tensor, weight: Tensor | None, **unused: Any) -> tuple[Any, None]:
            return (weight, hidden), None

        def loss(labels: Tensor, pending: tuple[Tensor | None, Tensor], return_argmax: bool = False) -> Any:
            both = losses(output_layer, *pending, labels)
            return both if return_argmax else both[0]

        postponed.weight = output_layer.weight  # type: ignore[attr-defined]
        return stock(**arguments | {"output_layer": postponed, "compute_language_model_loss": loss})

    with _wrapped(gpt_model, "process_mtp_loss", process), _wrapped(hybrid_model, "process_mtp_loss", process):
        yield


def self_attentions(chunk: Chunk) -> list[Any]:
    from megatron.core.transformer.attention import SelfAttention

    return [module for module in chunk.modules() if isinstance(module, SelfAttention)]


def hybrid_layers(chunk: Chunk, part: str, class_name: str) -> list[Any]:
    """The layers, MTP's included, whose attribute `part` is of exactly that class."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack

    stacks = [module for module in chunk.modules() if isinstance(module, HybridStack)]
    layers = [layer for stack in stacks for layer in stack.layers]
    return [layer for layer in layers if type(getattr(layer, part, None)).__name__ == class_name]


def is_checkpointing(config: TransformerConfig) -> bool:
    """Whether this is either pass of something that is recomputed. Under FP8, Transformer Engine does that."""
    if config.fp8:
        from transformer_engine.pytorch import distributed

        if distributed._IN_ACTIVATION_RECOMPUTE_REGION:
            return True
    return checkpointing.is_checkpointing()


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Behind frozen embeddings `x` takes no gradient, and Core would then skip the backward pass."""
    return tensor_parallel.checkpoint(function, False, x if x.requires_grad else x.detach().requires_grad_())


def unwrap_adapter(module: Any) -> tuple[Any, Any]:
    """Core's linear layer, and Bridge's adapter on it or None."""
    from megatron.bridge.peft.lora_layers import LoRALinear

    return (module.to_wrap, module.adapter) if isinstance(module, LoRALinear) else (module, None)


def schedule_config(model: Any) -> Any:
    """Of the wrapped model that a step is given. Bridge puts the schedule's functions there alone: in BF16, a Qwen3.5
    chunk and its layers hold a copy without them."""
    return utils.get_model_config(model)


def reduces_early(model: Any) -> bool:
    """Whether `ddp.overlap_grad_reduce` is in force. Only then does Bridge give the schedule a way to hold it off."""
    return schedule_config(model).no_sync_func is not None


def fp8_is_on() -> bool:
    """Inside a layer's forward pass. Core turns it off for the layers that the precision leaves in BF16."""
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    return FP8GlobalStateManager.is_fp8_enabled()


def take_first_microbatch(linear: Any) -> bool:
    """Under FP8, Core's schedule flags each linear layer at the start of a step, and the layer clears the flag."""
    first, linear.__dict__["is_first_microbatch"] = linear.is_first_microbatch, False
    return first


def whole_sequence(x: Tensor, group: ProcessGroup) -> Tensor:
    return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)


def all_columns(x: Tensor, group: ProcessGroup) -> Tensor:
    return tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(x, group=group)


def context_cut(parameter: Tensor, group: ProcessGroup, widths: Sequence[int] | None = None) -> Tensor:
    """This context-parallel rank's heads of a GDN parameter, or of each of its parts."""
    from megatron.core.ssm.gated_delta_net.common import get_parameter_local_cp

    return get_parameter_local_cp(parameter, 0, group, widths)


def stock_dispatcher(dispatcher: Any) -> str | None:
    """Which of Core's two plain dispatchers it is. None for any other, or for one that was patched."""
    names: dict[type, str] = {token_dispatcher.MoEAlltoAllTokenDispatcher: "alltoall"}
    names[token_dispatcher.MoEAllGatherTokenDispatcher] = "allgather"
    return None if any(map(callable, vars(dispatcher).values())) else names.get(type(dispatcher))


def set_splits(dispatcher: Any, sent: list[int], received: list[int]) -> None:
    """Tell Core's all-to-all dispatcher how many rows go to each rank and come from each, which it would count."""
    dispatcher.input_splits, dispatcher.output_splits, dispatcher.tokens_per_expert = sent, received, None


def routers(chunk: Chunk) -> list[Any]:
    from megatron.core.transformer.moe.router import Router

    return [module for module in chunk.modules() if isinstance(module, Router)]


def wrap_searches(replicated: Callable[..., Any], reset: Callable[..., None]) -> None:
    """For good, since they run after the forward step has returned. Each gets the stock function first."""
    from megatron.bridge.peft import utils as adapters

    core: Any = importlib.import_module(_FINALIZE)  # its package has a function of the same name
    adapters._expert_parallel_replicated_params = partial(replicated, adapters._expert_parallel_replicated_params)
    core.reset_model_temporary_tensors = partial(reset, core.reset_model_temporary_tensors)


def expert_bias(router: Any) -> Tensor | None:
    router._maintain_float32_expert_bias()
    return router.expert_bias


def aux_loss_scale() -> Tensor | float:
    """What Core's schedule multiplies the auxiliary losses by. It is known only after the forward pass."""
    scale = moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale
    return 1 if scale is None else scale


def log_aux_loss(router: Any, name: str, value: Tensor, group: ProcessGroup, needs_dp_avg: bool) -> None:
    layers = router.config.num_layers + (router.config.mtp_num_layers or 0)
    place = (router._get_metric_layer_number(), layers)
    moe_logging.get_moe_metrics_tracker().record(name, value, *place, reduce_group=group, needs_dp_avg=needs_dp_avg)


def is_swiglu(config: TransformerConfig) -> bool:
    return bool(config.gated_linear_unit) and config.activation_func is torch.nn.functional.silu


def adam_parts(optimizer: MegatronOptimizer) -> list[Any]:
    """Core's distributed optimizers, each around a FusedAdam: one for dense weights, perhaps one for experts."""
    parts = [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]
    if not all(type(part.optimizer).__name__ == "FusedAdam" and part.optimizer.adam_w_mode for part in parts):
        raise MegaplugError("fused_adam needs Transformer Engine's FusedAdam. Name the speedups without it.")
    return parts


def model_copies(part: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each FP32 main weight of this rank, and the piece of the model that it is rounded into."""
    for mains, copies in zip(part.shard_fp32_from_float16_groups, part.shard_float16_groups, strict=True):
        yield from zip(mains, copies, strict=True)


def skip_checks_after_gathering(chunk: Chunk) -> None:
    """Core goes through every parameter after gathering them, for any that is quantized or has left its buffer.
    `fused_adam` allows none of the first kind, and the second shows in its address."""

    def unless_in_place(stock: Callable[[], None], places: list[tuple[Tensor, int]]) -> None:
        if any(parameter.data_ptr() != place for parameter, place in places):
            stock()

    for group in [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]:
        places = [
            (parameter, bucket.param_data[bucket.param_to_index[parameter][0] :].data_ptr())
            for bucket in group.buckets
            for parameter in bucket.params
        ]
        group._post_param_sync = partial(unless_in_place, group._post_param_sync, places)


@contextlib.contextmanager
def without_clip_and_copy(parts: list[Any], clip: Callable[[float, Any], None]) -> Iterator[None]:
    """Call `clip(limit, norm)` where Core would clip, and leave the model's weights alone after the update."""

    def note(stock: Any, parameters: Any, max_norm: float, total_norm: Any, **unused: Any) -> None:
        clip(max_norm, total_norm)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_wrapped(core_optimizer, "clip_grad_by_total_norm_fp32", note))
        for part in parts:
            stack.enter_context(_wrapped(part, "_copy_main_params_to_model_params", lambda stock: None))
        yield
