"""The speedup `short_attention`: packed rows of short samples go through this plugin's FlashAttention, or PyTorch's.

cuDNN is faster on long samples, but builds a new plan, for a second or so, whenever the number of samples
reaches a new range.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk, this_machine
from megaplug_fast import upstream
from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.rows import SHORT_SAMPLE, Row
from megaplug_fast.speedups.short_attention import has_own_kernels
from megaplug_fast.token_layout import token_layout


def install(chunk: Chunk) -> None:
    upstream.check()
    for core in upstream.core_attentions(chunk):
        upstream.ATTENTION_FORWARD.replace(_ShortAttention(core, chunk.pg_collection.cp), on=core)


def kernels(chunk: Chunk) -> list[str]:
    return sorted({name for core in upstream.core_attentions(chunk) for name in core.forward.kernels})


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, row: Row, scale: float | None, window: int | None
) -> Tensor:
    """Compute causal attention within each sample. The inputs and the result are [tokens, heads, head dim].

    A query sees itself and the `window` tokens before it. With None, it sees all earlier tokens of its sample.
    """
    if _suits_triton(query.size(2)):
        # PyTorch's kernel must also run where Triton is not installed.
        from megaplug_fast.ops.banded_attention import banded_attention

        return banded_attention(query, key, value, sinks, row.bands(window), scale)
    assert sinks is None, "A model with sinks gets this speedup only where the Triton kernels run."
    options: dict[str, Any] = {"scale": scale}
    if window is not None and window < row.max_seqlen - 1:
        options |= {"window_size_left": window, "window_size_right": 0}
    lengths = (row.cu_seqlens, row.cu_seqlens, row.max_seqlen, row.max_seqlen)
    # The three constants are the dropout, `is_causal` and `return_debug_mask`.
    return torch.ops.aten._flash_attention_forward(query, key, value, *lengths, 0.0, True, False, **options)[0]


@cache
def _suits_triton(head_dim: int) -> bool:
    return has_own_kernels(this_machine(), head_dim)


class _ShortAttention:
    """Stands in for the `forward` of `core_attention`, and calls the original unless all samples are short."""

    def __init__(self, core_attention: Any, cp_group: ProcessGroup) -> None:
        self.kernels: set[str] = set()
        self._module = core_attention
        self._original = core_attention.forward
        self._scale = core_attention.softmax_scale
        self._window = upstream.sliding_window(core_attention)
        self._cp_group = cp_group

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        packing = kwargs.get("packed_seq_params")
        batch = token_layout(packing, (len(query), 1), self._cp_group, query.device) if packing else None
        if batch is None or batch.row.max_seqlen > SHORT_SAMPLE:
            return self._original(query, key, value, *args, **kwargs)
        self.kernels.add("Triton attention" if _suits_triton(query.size(2)) else "PyTorch FlashAttention")
        sinks = self._module.softmax_offset
        if batch.exchange is None:
            return attend(query, key, value, sinks, batch.row, self._scale, self._window).flatten(1)
        query, key, value = _shard_by_heads(batch.exchange, query, key, value)
        if sinks is not None:
            sinks = sinks.chunk(self._cp_group.size())[self._cp_group.rank()]
        context = attend(query, key, value, sinks, batch.row, self._scale, self._window)
        return batch.exchange.to_tokens(context.flatten(1))


def _shard_by_heads(exchange: Exchange, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Return all tokens of this CP rank's heads. Ranks that share a key and value head each get a copy of it."""
    cp_size = exchange.group.size()
    head_dim = query.size(2)
    ranks_per_key_head = cp_size // key.size(1)
    if ranks_per_key_head > 1:
        key = key.repeat_interleave(ranks_per_key_head, 1)
        value = value.repeat_interleave(ranks_per_key_head, 1)
    widths = [part.size(1) * head_dim for part in (query, key, value)]
    qkv = exchange.to_heads(torch.cat([query, key, value], dim=1).flatten(1), widths)
    return [part.unflatten(1, (-1, head_dim)) for part in qkv.split([width // cp_size for width in widths], dim=1)]
