"""Every name of torch, Core and Bridge that the cpu platform replaces, with the reason."""

import logging
import pkgutil
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo  # indexes the functions of torch.cuda as it loads, so it has to see the originals

from core_hooks import Seam, require_seams
from megaplug_cpu import device
from megaplug_cpu.engine import package
from megaplug_cpu.loopback import keep_gloo_on_loopback

type Function = Callable[..., Any]


class Patch(NamedTuple):
    seam: Seam
    replace: Callable[[Any], Any]
    """Given the original, return what takes its place."""


def _wrap(target: str, reason: str, replace: Callable[[Any], Any]) -> Patch:
    return Patch(Seam(target, reason), replace)


def _set(target: str, reason: str, value: Any) -> Patch:
    return _wrap(target, reason, lambda original: value)


def _init_on_loopback(init_process_group: Function) -> Function:
    @wraps(init_process_group)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        keep_gloo_on_loopback()
        return init_process_group(*args, **kwargs)

    return wrapped


def _without_device_ids(barrier: Function) -> Function:
    return lambda group=None, async_op=False, device_ids=None: barrier(group, async_op)


def _with_one_device(function: Function) -> Function:
    return mock.patch.object(torch.cuda, "device_count", lambda: 1)(function)


def _also_for_cpu_tensors(move: Function) -> Function:
    def wrapped(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    return wrapped


def _copy_storage(target: torch.Tensor, source: torch.Tensor) -> None:
    """Refill a freed storage without autograd noticing."""
    target.untyped_storage().resize_(source.untyped_storage().nbytes()).copy_(source.untyped_storage())


def _knowing_the_stand_in(version: Function) -> Function:
    return lambda name: package.VERSION if name == "transformer-engine" else version(name)


_STREAMS = "code that orders work on CUDA streams"
_RNG = "Core's per-rank random streams, and their place in checkpoints"

TORCH = (
    _set("torch.cuda:is_available", "ignoring a GPU that torch has already seen", lambda: False),
    _set("torch.cuda:device_count", "ignoring a GPU that torch has already seen", lambda: 0),
    _set("torch.cuda:current_device", "the device of most tensors that Megatron makes", lambda: 0),
    _set("torch.cuda:set_device", "choosing a rank's device", device.nothing),
    _set("torch.cuda:synchronize", _STREAMS, device.nothing),
    _set("torch.cuda:Event", _STREAMS, device.Event),
    _set("torch.cuda:Stream", _STREAMS, device.Stream),
    _set("torch.cuda:stream", _STREAMS, device.no_context),
    _set("torch.cuda:set_stream", _STREAMS, device.nothing),
    _set("torch.cuda:current_stream", _STREAMS, lambda index=None: device.STREAM),
    _set("torch.cuda:default_stream", _STREAMS, lambda index=None: device.STREAM),
    _set("torch.cuda:is_current_stream_capturing", "checks for CUDA graph capture", lambda: False),
    _set("torch.cuda:memory_stats", "Bridge's memory log", device.no_memory_stats),
    _set("torch.cuda.nvtx:range_push", "profiler ranges", device.nothing),
    _set("torch.cuda.nvtx:range_pop", "profiler ranges", device.nothing),
    _set("torch.cuda:get_rng_state", _RNG, device.GENERATOR.get_state),
    _set("torch.cuda.random:get_rng_state", _RNG, device.GENERATOR.get_state),
    _set("torch.cuda:set_rng_state", _RNG, device.GENERATOR.set_state),
    _set("torch.cuda:manual_seed", _RNG, device.GENERATOR.manual_seed),
    _set("torch.cuda:default_generators", _RNG, (device.GENERATOR,)),
    _set("torch.cuda:_lazy_call", _RNG, lambda function, **options: function()),
    _wrap("torch.autograd:_engine_run_backward", "tensors made during the backward pass", device.on_cpu),
    _wrap("torch.distributed:init_process_group", "keeping one machine's ranks on loopback", _init_on_loopback),
    _wrap("torch.distributed:barrier", "Bridge's barrier on a CUDA device", _without_device_ids),
)

MEGATRON = (
    _wrap(
        "megatron.bridge.training.setup:initialize_megatron",
        "starting without CUDA",
        lambda initialize: partial(initialize, allow_no_cuda=True),
    ),
    _set(
        "megatron.bridge.training.setup:set_jit_fusion_options", "skipping the warm-up of fused kernels", device.nothing
    ),
    _wrap("megatron.bridge.training.initialize:_set_random_seed", _RNG, _with_one_device),
    _wrap(
        "megatron.bridge.peft.utils:version", "LoRA's look-up of Transformer Engine's version", _knowing_the_stand_in
    ),
    _wrap(
        "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
        "all-to-all split sizes, which Core converts only when they come from a GPU",
        _also_for_cpu_tensors,
    ),
    _set(
        "megatron.core.activation_policy.recompute.checkpointing:_get_share_storage",
        "selective recompute, for which Core would compile C++ during the first step",
        lambda: _copy_storage,
    ),
)


def install() -> None:
    """Patch torch, offer the stand-in for Transformer Engine, then import Megatron and patch that."""
    _apply(TORCH)
    package.install()
    device.OnCpu().__enter__()
    import megatron.bridge  # noqa: F401  # a failed import shows its own cause, not a list of missing seams

    _apply(MEGATRON)
    # One generator serves as both the host's and the device's, so this warning would come with every layer.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: not record.getMessage().startswith("CPU RNG state changed")
    )


def _apply(patches: tuple[Patch, ...]) -> None:
    require_seams("megaplug-cpu", [patch.seam for patch in patches])
    for seam, replace in patches:
        module, _, name = seam.target.partition(":")
        setattr(pkgutil.resolve_name(module), name, replace(pkgutil.resolve_name(seam.target)))
