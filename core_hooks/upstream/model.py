"""Core's model: what is put into it, and what it ran."""

import contextlib
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from core_hooks.api.types import Chunk, Config
from core_hooks.upstream.adapter_rows import adapters_saved_at


def before_wrapping(config: Config, function: Callable[[list[Any]], None]) -> None:
    """Call `function` on this rank's model chunks once they are built. Checkpoints do not record it."""
    from megatron.bridge.training.setup import _register_pre_wrap_hook

    def hook(chunks: list[Chunk]) -> list[Any]:
        function(chunks)
        return chunks

    _register_pre_wrap_hook(config.model, hook)


def replace_dispatchers(chunk: Chunk, factory: Callable[..., Any]) -> None:
    """Core picks the dispatcher from a closed list, so an outside one is assigned afterwards."""
    from megatron.core.transformer.moe.moe_layer import MoELayer

    for layer in chunk.modules():
        if isinstance(layer, MoELayer):
            layer.token_dispatcher = factory(
                layer.num_local_experts,
                layer.local_expert_indices,
                config=layer.config,
                pg_collection=chunk.pg_collection,
            )
            if layer.use_shared_expert and layer.shared_expert_overlap:
                layer.token_dispatcher.set_shared_experts(layer.shared_experts)


def dispatcher_classes(chunk: Chunk) -> set[str]:
    from megatron.core.transformer.moe.moe_layer import MoELayer

    layers = [layer for layer in chunk.modules() if isinstance(layer, MoELayer)]
    return {type(layer.token_dispatcher).__name__ for layer in layers if layer.token_dispatcher is not None}


def attention_kernels(chunk: Chunk) -> list[str]:
    """The kernel that Transformer Engine picked for its latest attention call."""
    module = importlib.import_module("transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention")
    picked = module._attention_backends
    names = {
        "use_flash_attention": f"FlashAttention {picked['flash_attention_backend']}",
        "use_fused_attention": "cuDNN fused attention",
        "use_unfused_attention": "Transformer Engine unfused attention",
    }
    return [name for flag, name in names.items() if picked[flag]]


def supply_missing_apex() -> None:
    """Core's output layer adds its weight gradient into the main one through APEX alone, while Bridge
    turns that fusion on whenever Transformer Engine is there. Do the same product without APEX."""
    import torch
    from megatron.core.tensor_parallel import layers

    if layers._grad_accum_fusion_available:
        return

    def accumulate(inputs: Any, grad_output: Any, main_grad: Any) -> None:
        left, right = grad_output.flatten(0, -2).t(), inputs.flatten(0, -2)
        wider = {} if left.dtype == main_grad.dtype else {"out_dtype": main_grad.dtype}
        torch.addmm(main_grad, left, right, out=main_grad, **wider)

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )
    layers._grad_accum_fusion_available = True


def vocabulary_of(size: int) -> contextlib.AbstractContextManager[Any]:
    """Build the model with `size` tokens, whatever the tokenizer has."""
    return mock.patch("megatron.bridge.training.setup._validate_and_set_vocab_size", lambda **sizes: (size, False))


def adapters_from(checkpoint: str) -> contextlib.AbstractContextManager[Any]:
    """Start PEFT from the adapters in that checkpoint of one process, since each layout would draw others.

    Core's gradient norm counts an adapter that experts share once on every expert-parallel rank. Count it once.
    """
    from megatron.bridge.peft import utils
    from megatron.bridge.training.setup import _apply_peft_transformation as adapt

    def adapt_and_load(peft: Any, base: list[Any]) -> list[Any]:
        chunks = adapt(peft, base)
        groups = chunks[0].pg_collection
        with adapters_saved_at(1):
            utils.load_peft_adapter_checkpoint(chunks, checkpoint, peft, pg_collection=groups)
        for weight in utils._expert_parallel_replicated_params(chunks):
            weight.shared = groups.ep.rank() > 0
        return chunks

    return mock.patch("megatron.bridge.training.setup._apply_peft_transformation", adapt_and_load)
