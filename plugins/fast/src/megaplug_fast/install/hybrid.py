"""Core's `HybridModel` has a layer for each branch, so the layer's whole `forward` is replaced."""

from collections.abc import Iterator

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.install.site import Site


def sites(chunk: Chunk, attribute: str) -> Iterator[Site]:
    for layer in upstream.hybrid_layers(chunk):
        if attribute == "mixer":
            yield Site(layer, upstream.MAMBA_LAYER_FORWARD, returns_context=False)
        else:
            yield Site(layer, upstream.TRANSFORMER_LAYER_FORWARD, returns_context=True)
