"""A plugin whose dispatcher is all-to-all, and which saves the first logits of the run."""

import os
from pathlib import Path

from core_hooks import Dispatcher, hookimpl


def watch(chunk):
    import torch

    def save(layer, inputs, output):
        if not Path(os.environ["LOGITS"]).exists():
            torch.save(output[0].detach().float().cpu(), os.environ["LOGITS"])

    chunk.output_layer.register_forward_hook(save)


@hookimpl
def megaplug_dispatchers():
    yield Dispatcher(name="spy", install=watch)
