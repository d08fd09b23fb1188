"""A plugin whose callback logs how many inputs of the decoder's layers were still in memory after a forward pass.

It also logs whether the embedding lies in the memory of the GPU's allocator.
"""

from core_hooks import Callback, CallbackProvider, Speedup, hookimpl

ALIVE = []
CHUNKS = []


def watch(chunk):
    import torch
    from torch.multiprocessing.reductions import StorageWeakRef

    CHUNKS.append(chunk)
    inputs = []

    def note(layer, arguments, options):
        if not torch.is_grad_enabled():  # A segment's first pass has none.
            inputs.append(StorageWeakRef(options.get("hidden_states", *arguments[:1]).untyped_storage()))

    for layer in chunk.decoder.layers:
        layer.register_forward_pre_hook(note, with_kwargs=True)
    chunk.decoder.register_forward_pre_hook(lambda *unused: inputs.clear())
    chunk.register_forward_hook(lambda *unused: ALIVE.append(sum(not each.expired() for each in inputs)))


def is_on_gpu(weight):
    import torch

    segments = torch.cuda.memory_snapshot() if weight.is_cuda else []
    return any(0 <= weight.data_ptr() - each["address"] < each["total_size"] for each in segments)


class Inputs(Callback):
    def on_step(self, run):
        embeddings = [chunk.embedding.word_embeddings.weight for chunk in CHUNKS if chunk.pre_process]
        run.log(inputs=ALIVE[-1], embedding_on_gpu=any(map(is_on_gpu, embeddings)))


@hookimpl
def megaplug_speedups():
    yield Speedup(name="watch", install=watch)


@hookimpl
def megaplug_callbacks():
    yield CallbackProvider(name="inputs", build=Inputs)
