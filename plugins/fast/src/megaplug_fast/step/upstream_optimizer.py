"""The reaches into Core's optimizer and DDP that `fused_adam` needs."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import rerun_state_machine
from torch import Tensor

from core_hooks import MegaplugError, Seam, require_seams

_AFTER_PARAM_GATHER = Seam(
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup._post_param_sync",
    "less CPU overhead after the weights are gathered",
)
_CLIP = Seam("megatron.core.optimizer.optimizer:clip_grad_by_total_norm_fp32", "clipping inside the fused update")
_COPY_TO_MODEL = Seam(
    "megatron.core.optimizer:DistributedOptimizer._copy_main_params_to_model_params", "copying inside the fused update"
)
_OPTIMIZER_STEP = Seam("megatron.core.optimizer:ChainedOptimizer.step", "the fused update")
_GRAD_NORM = Seam("megatron.core.optimizer:ChainedOptimizer.get_grad_norm", "the norm of gradients not yet averaged")
_SCALE_GRADIENTS = Seam(
    "megatron.core.distributed:DistributedDataParallel.scale_gradients", "averaging inside the fused update"
)
_ADAM_STEP = Seam("transformer_engine.pytorch.optimizers:FusedAdam.step", "the fused update", check_at_start=False)
_CHECK_BUCKETS = Seam(
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.check_grads",
    "one check for NaN, in place of one for each bucket",
)
_HAND_OVER_GRADS = Seam(
    "megatron.core.optimizer:DistributedOptimizer._copy_model_grads_to_main_grads", "keeping the gradients' views"
)
_GRADS_FOR_NORM = Seam(
    "megatron.core.optimizer:DistributedOptimizer.get_grads_for_grad_norm", "keeping the gradients' views"
)


def check() -> None:
    require_seams("megaplug-fast", Seam.declared_in(__name__))


def distributed_optimizers(optimizer: Any) -> list[Any]:
    """Return Core's distributed optimizers, each around a FusedAdam: one for dense weights, perhaps one for experts."""
    parts = [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]
    if not all(type(part.optimizer).__name__ == "FusedAdam" and part.optimizer.adam_w_mode for part in parts):
        raise MegaplugError("fused_adam needs Transformer Engine's FusedAdam. Name the speedups without it.")
    return parts


def main_and_model_shards(part: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each of this rank's FP32 main weights, with the shard of the model's weight that it is rounded into."""
    for mains, shards in zip(part.shard_fp32_from_float16_groups, part.shard_float16_groups, strict=True):
        yield from zip(mains, shards, strict=True)


def replace_optimizer_step(optimizer: Any, step: Callable[[], Any], grad_norm: Callable[[], Any]) -> None:
    _OPTIMIZER_STEP.replace(step, on=optimizer)
    _GRAD_NORM.replace(grad_norm, on=optimizer)


def replace_adam_step(adam: Any, step: Callable[[], None]) -> None:
    _ADAM_STEP.replace(step, on=adam)


def replace_gradient_scaling(wrapped_chunk: Any, scale: Callable[[Any], None]) -> None:
    _SCALE_GRADIENTS.replace(scale, on=wrapped_chunk)


def skip_checks_after_gathering(wrapped_chunk: Any) -> None:
    """After an all-gather, Core looks at every parameter, for any that is quantised or has left its buffer.

    `fused_adam` allows none of the first kind, and the second kind shows in its address.
    """

    def check_if_moved(original: Callable[[], None], addresses: list[tuple[Tensor, int]]) -> None:
        if any(parameter.data_ptr() != address for parameter, address in addresses):
            original()

    for group in _bucket_groups(wrapped_chunk):
        addresses = [
            (parameter, bucket.param_data[bucket.param_to_index[parameter][0] :].data_ptr())
            for bucket in group.buckets
            for parameter in bucket.params
        ]
        _AFTER_PARAM_GATHER.replace(partial(check_if_moved, group._post_param_sync, addresses), on=group)


@contextlib.contextmanager
def without_clip_and_copy(parts: list[Any], clip: Callable[[float, Any], None]) -> Iterator[None]:
    """Call `clip(max_norm, total_norm)` where Core would clip, and keep Core from copying to the model's weights."""

    def note_clip(parameters: Any, max_norm: float, total_norm: Any, **unused: Any) -> None:
        clip(max_norm, total_norm)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_CLIP.replaced(note_clip))
        for part in parts:
            stack.enter_context(_COPY_TO_MODEL.replaced(lambda: None, on=part))
        yield


def keep_gradient_views(part: Any) -> None:
    """In each step, Core gives every main weight a new view of its gradient, and then picks those for the norm.

    Where the gradients are in FP32, nothing is copied, so the first step's views serve for all.
    """
    if any(buffer.grad_dtype != torch.float32 for buffer in part.buffers):
        return
    make_views = part._copy_model_grads_to_main_grads
    views: list[tuple[Tensor, Tensor]] = []

    def hand_over() -> None:
        for main, view in views:
            main.grad = view
        if not views:
            make_views()
            views.extend((main, main.grad) for main in part.get_parameters())
            _GRADS_FOR_NORM.replace(part.get_grads_for_grad_norm().copy, on=part)

    _HAND_OVER_GRADS.replace(hand_over, on=part)


def take_over_nan_check(wrapped_chunk: Any) -> bool:
    """Core reads each bucket's norm before reducing it, and so waits for the GPU. Turn that off, and say if it was on.

    It stays on where Core needs each rank's own norms: to find spikes, or to rerun a step.
    """
    config = wrapped_chunk.ddp_config
    reruns = rerun_state_machine.get_rerun_state_machine().get_mode() != rerun_state_machine.RerunMode.DISABLED
    if reruns or config.check_for_large_grads or not config.check_for_nan_in_grad:
        return False
    for group in _bucket_groups(wrapped_chunk):
        _CHECK_BUCKETS.replace(lambda **checks: None, on=group)
    return True


def require_finite(grad_norm: float) -> None:
    """Raise the error of Core's own check."""
    rerun_state_machine.get_rerun_state_machine().validate_result(
        grad_norm, lambda norm: not math.isfinite(norm), "found NaN in local grad norm, or in that of another rank"
    )


def _bucket_groups(wrapped_chunk: Any) -> list[Any]:
    return [*wrapped_chunk.bucket_groups, *wrapped_chunk.expert_parallel_bucket_groups]
