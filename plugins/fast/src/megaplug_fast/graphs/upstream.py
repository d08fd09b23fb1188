"""The reaches into Bridge's and Core's internals that `cuda_graphs` and `shared_prefixes` need, to wrap the decoder."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core import utils
from torch import Tensor

from core_hooks import Chunk, Seam, require_seams
from megaplug_fast.upstream import hybrid_layers, viewless

_WRAPPING = "CUDA graphs and shared prefixes"
_REPLAYING = "replaying the layers from CUDA graphs"
_HYBRID_DECODER_FORWARD = Seam("megatron.core.models.hybrid.hybrid_block:HybridStack.forward", _WRAPPING)
_GPT_DECODER_FORWARD = Seam("megatron.core.transformer.transformer_block:TransformerBlock.forward", _WRAPPING)
_GRAD_READY = Seam(
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.register_grad_ready", _REPLAYING
)
_RELEASING_GRAPHS = "releasing CUDA graphs, which NCCL would wait for"
_AFTER_TRAINING = Seam("megatron.bridge.training.train:_release_cuda_graph_references", _RELEASING_GRAPHS)
_AFTER_FAILURE = Seam("megatron.bridge.training.pretrain:_release_cuda_graph_references", _RELEASING_GRAPHS)


def check() -> None:
    require_seams("megaplug-fast", Seam.declared_in(__name__))


def branch_forwards(chunk: Chunk, layer: Any) -> list[Any]:
    """Return the methods that compute a decoder layer's branches, in their order."""
    from megatron.core.models.gpt import GPTModel

    if isinstance(chunk, GPTModel) and "forward" not in vars(layer):
        return [layer._forward_attention, layer._forward_mlp]
    return [layer.forward]


def replace_decoder_forward(chunk: Chunk, forward: Callable[..., Any]) -> None:
    _decoder_forward(chunk).replace(forward, on=chunk.decoder)


def replacing_decoder_forward(chunk: Chunk, forward: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return _decoder_forward(chunk).replaced(forward, on=chunk.decoder)


def _decoder_forward(chunk: Chunk) -> Seam:
    return _HYBRID_DECODER_FORWARD if hybrid_layers(chunk) else _GPT_DECODER_FORWARD


def decoder_input(decoder: Any, hidden_states: Any) -> Tensor:
    """Do what Core's decoders do before their first layer."""
    if not decoder.pre_process:
        return decoder.input_tensor
    return hidden_states.unwrap() if isinstance(hidden_states, utils.WrappedTensor) else hidden_states


def decoder_output(decoder: Any, hidden_states: Tensor) -> Tensor:
    """Do what Core's decoders do after their last layer. Each has its own name for the final norm."""
    norm = decoder.final_layernorm if hasattr(decoder, "final_layernorm") else getattr(decoder, "final_norm", None)
    return viewless(hidden_states if norm is None else norm(hidden_states))


def has_foreign_hooks(decoder: Any) -> bool:
    """Say whether a layer has a forward hook beside the one with which Core's DDP waits for its weights."""
    hooks = [hook for layer in decoder.layers for hook in (layer._forward_pre_hooks | layer._forward_hooks).values()]
    return any(not getattr(hook, "__module__", "").startswith("megatron.") for hook in hooks)


def deferring_grad_ready(defer: Callable[[Callable[[], None]], None]) -> contextlib.AbstractContextManager[None]:
    """Hand `defer` each call that tells DDP of a complete gradient. The last for a bucket starts its reduction."""
    register = _GRAD_READY.get()
    return _GRAD_READY.replaced(lambda *arguments: defer(partial(register, *arguments)))


def before_teardown(release: Callable[[], None]) -> None:
    """Call `release` where Bridge releases its own CUDA graphs: after training, and after a failure."""

    def release_first(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        release()
        return original(*arguments, **options)

    for seam in (_AFTER_TRAINING, _AFTER_FAILURE):
        seam.replace(partial(release_first, seam.get()))
