"""The speedup `short_attention`: rows of short samples go through the FlashAttention that is part of PyTorch.

cuDNN is faster on long samples, but builds a new plan, for a second or so, whenever the number of samples
reaches a new range.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.context import micro_batch
from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.rows import SHORT, Row


def install(chunk: Chunk) -> None:
    upstream.check()
    for attention in upstream.self_attentions(chunk):
        core = attention.core_attention
        core.forward = _ByLength(core.forward, attention.config.softmax_scale, chunk.pg_collection.cp)


def kernels(chunk: Chunk) -> list[str]:
    ran = any(attention.core_attention.forward.ran for attention in upstream.self_attentions(chunk))
    return ["PyTorch FlashAttention"] if ran else []


def attend(query: Tensor, key: Tensor, value: Tensor, row: Row, scale: float | None) -> Tensor:
    """Causal attention within each sample, on [tokens, heads, size]."""
    sizes = (row.offsets, row.offsets, row.longest, row.longest)
    return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, True, False, scale=scale)[0]


class _ByLength:
    def __init__(self, stock: Any, scale: float | None, context_group: ProcessGroup) -> None:
        self._stock, self._scale, self._group, self.ran = stock, scale, context_group, False

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
        packing = options.get("packed_seq_params")
        batch = packing and micro_batch(packing, (len(query), 1), self._group, query.device)
        if not batch or batch.row.longest > SHORT:
            return self._stock(query, key, value, *rest, **options)
        self.ran = True
        if batch.exchange is None:
            return attend(query, key, value, batch.row, self._scale).flatten(1)
        query, key, value = _by_heads(batch.exchange, query, key, value)
        mixed = attend(query, key, value, batch.row, self._scale)
        return batch.exchange.to_tokens(mixed.flatten(1))


def _by_heads(exchange: Exchange, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Whole samples of this context-parallel rank's heads. Ranks that share a key head each get a copy."""
    ranks, size = exchange.group.size(), query.size(2)
    if (copies := ranks // key.size(1)) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    widths = [part.size(1) * size for part in (query, key, value)]
    mine = exchange.to_heads(torch.cat([query, key, value], dim=1).flatten(1), widths)
    return [part.unflatten(1, (-1, size)) for part in mine.split([width // ranks for width in widths], dim=1)]
