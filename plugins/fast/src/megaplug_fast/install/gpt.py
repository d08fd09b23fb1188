"""A layer of Core's `GPTModel` has two branches. Each has a method of its own, so either can be replaced alone."""

from collections.abc import Iterator

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.install.site import Site


def sites(chunk: Chunk, attribute: str) -> Iterator[Site]:
    for layer in upstream.gpt_layers(chunk):
        if attribute == "self_attention":
            yield Site(layer, upstream.ATTENTION_BRANCH_FORWARD, returns_context=True, ends_layer=False)
        else:
            is_last = layer in chunk.decoder.layers[-1:]
            yield Site(layer, upstream.MLP_BRANCH_FORWARD, returns_context=False, ends_stage=is_last)
