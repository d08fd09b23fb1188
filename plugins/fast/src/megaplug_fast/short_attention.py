"""The speedup `short_attention`: rows of short samples go through the FlashAttention that is part of PyTorch.

cuDNN is faster on long samples, but builds a new plan, for a second or so, whenever the number of samples
reaches a new range.
"""

from typing import Any

import torch
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.rows import SHORT, row_of


def install(chunk: Any) -> None:
    upstream.check()
    for attention in upstream.self_attentions(chunk):
        attention.core_attention.forward = _ByLength(attention.core_attention.forward, attention.config.softmax_scale)


def kernels(chunk: Any) -> list[str]:
    ran = any(attention.core_attention.forward.ran for attention in upstream.self_attentions(chunk))
    return ["PyTorch FlashAttention"] * ran


def attend(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float | None) -> Tensor:
    """Causal attention within each sample, on [tokens, heads, size]."""
    sizes = (offsets, offsets, longest, longest)
    return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, True, False, scale=scale)[0]


class _ByLength:
    def __init__(self, stock: Any, scale: float | None) -> None:
        self._stock, self._scale, self.ran = stock, scale, False

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
        packing = options.get("packed_seq_params")
        if packing is None or (row := row_of(packing, query)).longest > SHORT:
            return self._stock(query, key, value, *rest, **options)
        self.ran = True
        return attend(query, key, value, row.offsets, row.longest, self._scale).flatten(1)
