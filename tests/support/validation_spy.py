"""A plugin whose attention is the CPU's, and which saves the tokens and logits of the run's last validation."""

import os

from core_hooks import AttentionBackend, hookimpl


def watch(chunk):
    import torch

    seen = {}

    def before(model, inputs, named):
        seen.update(tokens=named["input_ids"][0], positions=named["position_ids"][0])

    def after(layer, inputs, output):  # multi-token prediction calls it first, and the main head last
        if not layer.training:
            torch.save(seen | {"logits": output[0][:, 0].clone()}, f"{os.environ['SPY']}.{os.environ['RANK']}")

    chunk.register_forward_pre_hook(before, with_kwargs=True)
    chunk.output_layer.register_forward_hook(after)


@hookimpl
def megaplug_attention_backends():
    yield AttentionBackend(kind="softmax", name="spy", install=watch)
