"""Runs where Bridge is imported: what Megatron's own layers save for the backward pass, beside the estimate.

The layers run in BF16 on the CPU. Its norms, attention and compiled activations save other tensors than a GPU's fused
kernels do, so each is wrapped to save what that kernel saves: its inputs, and for attention its output too.
"""

import contextlib
import functools
import weakref
from unittest import mock

import torch
from against_core import as_rank, build_stage, on_cpu
from megatron.core.packed_seq_params import PackedSeqParams
from sample_configs import resolved

from core_hooks import is_packed
from core_hooks.estimate.memory.estimate import GIB, estimate_memory
from core_hooks.upstream.mends import mend_model
from megaplug_cpu.engine import attention, linear, norms


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, saves_output, *arguments):
        output = function(*arguments).contiguous()
        # Transformer Engine copies an input that is a strided view.
        inputs = [each.contiguous() for each in arguments if isinstance(each, torch.Tensor)]
        ctx.save_for_backward(*inputs, *([output] if saves_output else []))
        return output


class CompiledActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.save_for_backward(x)
        return function(x)


class Saved:
    """This lives as long as the part of the graph that saved the tensor."""

    def __init__(self, tensor):
        self.storage = tensor.untyped_storage()


@contextlib.contextmanager
def saving_as_on_a_gpu():
    normalize = functools.partial(Kernel.apply, norms.normalize, False)
    attend = attention.DotProductAttention._attend_each_span
    with (
        mock.patch.object(norms, "normalize", normalize),
        mock.patch.object(linear, "normalize", normalize),
        mock.patch.object(
            attention.DotProductAttention, "_attend_each_span", lambda *a: Kernel.apply(attend, True, *a)
        ),
    ):
        yield


def saved_bytes(model, config):
    """Run one packed row of two samples as far as the output layer."""
    length = config.model.seq_length
    saved, sizes = weakref.WeakSet(), {}

    def pack(tensor):
        saved.add(holder := Saved(tensor))
        return holder

    def count(module, args):
        storages = [each.storage for each in saved] + [args[0].untyped_storage()]
        sizes.update({each.data_ptr(): each.nbytes() for each in storages})

    def require_gradient(module, args):
        """Under LoRA, the first layer's input needs no gradient. The estimate counts that layer like the others."""
        args[0].requires_grad_()

    model.output_layer.register_forward_pre_hook(count)
    model.decoder.layers[0].register_forward_pre_hook(require_gradient)
    boundaries = torch.tensor([0, length // 2, length], dtype=torch.int32)
    packing = PackedSeqParams("thd", boundaries, boundaries, max_seqlen_q=length // 2, max_seqlen_kv=length // 2)
    tokens = torch.arange(length)[None]
    with saving_as_on_a_gpu(), torch.autograd.graph.saved_tensors_hooks(pack, lambda holder: None):
        model(tokens, tokens, None, packed_seq_params=packing if is_packed(config) else None)
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def activations(cases):
    """For each case, the bytes that the estimate gives and those that the model saved."""
    results = []
    for name, world, settings in cases:
        config = on_cpu(name, settings)
        precision = config.mixed_precision
        precision.fp32, precision.bf16, precision.params_dtype = False, True, torch.bfloat16
        estimate = estimate_memory(resolved(config, world), world)
        function = config.model.activation_func
        if function.__name__ in ("fast_gelu", "quick_gelu") and not config.model.bias_activation_fusion:
            config.model.activation_func = functools.partial(CompiledActivation.apply, function)
        with as_rank(0, world, config.model):
            chunks = build_stage(config.model, 0)
            mend_model(chunks)
            (model,) = config.peft(chunks) if config.peft else chunks
            results.append([estimate["activations"] * GIB, saved_bytes(model.bfloat16(), config)])
    return results
