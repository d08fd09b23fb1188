"""Keep a frozen embedding in pinned CPU memory, where the GPU reads the rows that it looks up.

Pinned memory has the same address on the GPU. So the weight stays a CUDA tensor, and the code that loads, reads or
writes it is unchanged.
"""

import torch
from torch import Tensor

from core_hooks.api.types import Chunk
from core_hooks.upstream.vocabulary import language_model


class _PinnedBytes:
    """torch takes an object with this attribute for GPU memory, and keeps it alive as long as a tensor uses it."""

    def __init__(self, count: int) -> None:
        self._memory = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
        is_read_only = False
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (count,),
            "typestr": "|u1",
            "data": (self._memory.data_ptr(), is_read_only),
        }


def pinned_copy(tensor: Tensor) -> Tensor:
    """Return a copy of a CUDA tensor that is a CUDA tensor too, but takes none of the GPU's memory."""
    raw = torch.as_tensor(_PinnedBytes(tensor.nbytes), device=tensor.device)
    return raw.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def install(chunk: Chunk) -> None:
    """Move the embedding of a chunk that has one. On the CPU platform it is in the CPU's memory already."""
    embedding = getattr(language_model(chunk), "embedding", None)
    if embedding and embedding.word_embeddings.weight.is_cuda:
        weight = embedding.word_embeddings.weight
        weight.data = pinned_copy(weight.data)
