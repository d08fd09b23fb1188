"""The reference GDN backend, except that the pipeline's middle stages take a packed row for one sample."""

from dataclasses import replace

from core_hooks import hookimpl
from megaplug_qwen35.gdn.backends import backends

REFERENCE = next(backend for backend in backends() if backend.name == "reference")


def install(chunk):
    from megaplug_qwen35 import upstream

    REFERENCE.install(chunk)
    if not (chunk.pre_process or chunk.post_process):
        for layer in upstream.gdn_layers(chunk):
            upstream.filter_boundaries(layer, lambda offsets, check: offsets[[0, -1]])


@hookimpl
def megaplug_attention_backends():
    yield replace(REFERENCE, name="boundless", install=install)
