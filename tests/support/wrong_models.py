"""A plugin that makes Megatron's model wrong in the way that WRONG names, for the comparison to find.

With IN_BF16 the CPU platform keeps BF16. It cannot train so, and the callback `stop` ends the run before step 1.
"""

import contextlib
import os
from dataclasses import replace
from unittest import mock

from core_hooks import Callback, CallbackProvider, Speedup, hookimpl


def _scaled(module, factor):
    module.register_forward_hook(lambda module, inputs, output: (output[0] * factor, *output[1:]))


def _one_mlp(chunk):
    for layer in chunk.decoder.layers:
        if layer.layer_number == 2:
            _scaled(layer.mlp, 1.1 if os.environ.get("IN_BF16") else 1.002)


def _one_expert(chunk):
    def swap(experts, inputs):
        experts.weight3.data.copy_(experts.weight2)

    chunk.decoder.layers[1].mlp.experts.linear_fc2.register_forward_pre_hook(swap)


def _no_boundaries(chunk):
    def join(module, arguments, options):
        packing = options["packed_seq_params"]
        whole = packing.cu_seqlens_q[[0, -1]]
        return arguments, options | {"packed_seq_params": replace(packing, cu_seqlens_q=whole, cu_seqlens_kv=whole)}

    for layer in chunk.decoder.layers:
        layer.self_attention.core_attention.register_forward_pre_hook(join, with_kwargs=True)


def _embedding(chunk):
    chunk.embedding.register_forward_hook(lambda module, inputs, output: output * 1.01)


def _final_norm(chunk):
    chunk.decoder.final_layernorm.register_forward_hook(lambda module, inputs, output: output * 1.01)


FAULTS = {
    "mlp": _one_mlp,
    "expert": _one_expert,
    "boundaries": _no_boundaries,
    "embedding": _embedding,
    "head": _final_norm,
}
PATCHES = {
    "raw codes": ("core_hooks.upstream.reading_hf_weights", lambda opener: contextlib.nullcontext()),
    "unknown to transformers": ("transformers.AutoModelForCausalLM._model_mapping", {}),
    "large": ("core_hooks.proof.sampling._BUDGETS", (0, 0)),
}


class Stop(Callback):
    def on_start(self, run):
        run.stop("the comparison is all that this run is for")


def _configure(config):
    if patch := PATCHES.get(os.environ.get("WRONG")):
        mock.patch(*patch).start()


@hookimpl
def megaplug_speedups():
    if os.environ.get("IN_BF16"):
        mock.patch("megaplug_cpu.config._use_fp32").start()
    install = FAULTS.get(os.environ.get("WRONG"), lambda chunk: None)
    return [Speedup(name="wrong", configure=_configure, install=install)]


@hookimpl
def megaplug_callbacks():
    return [CallbackProvider(name="stop", build=Stop)]
