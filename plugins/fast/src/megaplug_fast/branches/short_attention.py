"""The speedup `short_attention`: packed rows of short samples go through this plugin's FlashAttention, or PyTorch's.

cuDNN is faster on long samples, but builds a new plan, for a second or so, whenever the number of samples
reaches a new range.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk, this_machine
from megaplug_fast import upstream
from megaplug_fast.branches.base import FixedForm, LayerInputs
from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.rows import SHORT_SAMPLE, Bands, Row
from megaplug_fast.speedups.short_attention import has_own_kernels
from megaplug_fast.token_layout import token_layout

# A CUDA graph of PyTorch's kernel has this much room for more and longer samples than the captured micro-batch has.
_SAMPLE_ROOM = 1.25
_SPARE_SAMPLES = 8
_LENGTH_ROOM = 1.75


def install(chunk: Chunk) -> None:
    upstream.check()
    for core in upstream.core_attentions(chunk):
        upstream.ATTENTION_FORWARD.replace(_ShortAttention(core, chunk.pg_collection.cp), on=core)


def kernels(chunk: Chunk) -> list[str]:
    return sorted({name for core in upstream.core_attentions(chunk) for name in core.forward.kernels})


def fixed_form(core_attention: Any, head_dim: int) -> FixedForm | None:
    """Return None unless this speedup is installed on that module."""
    forward = core_attention.forward
    if not isinstance(forward, _ShortAttention):
        return None
    return FixedForm(_DescribeSamples(head_dim, forward.window), forward.on_short_samples)


class Boundaries(NamedTuple):
    """The samples as PyTorch's kernel takes them. Some may be empty, and none need be as long as `max_seqlen`."""

    cu_seqlens: Tensor
    max_seqlen: int


class _ShortRow(NamedTuple):
    samples: Bands | Boundaries
    exchange: Exchange | None


def samples_of(row: Row, head_dim: int, window: int | None) -> Bands | Boundaries:
    """Describe the row for the kernel that takes these heads."""
    return row.bands(window) if _suits_triton(head_dim) else Boundaries(row.cu_seqlens, row.max_seqlen)


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, samples: Bands | Boundaries, scale: float | None,
    window: int | None,
) -> Tensor:  # fmt: skip
    """Compute causal attention within each sample. The inputs and the result are [tokens, heads, head dim].

    A query sees itself and the `window` tokens before it. With None, it sees all earlier tokens of its sample.
    """
    if isinstance(samples, Bands):
        # PyTorch's kernel must also run where Triton is not installed.
        from megaplug_fast.ops.banded_attention import banded_attention

        return banded_attention(query, key, value, sinks, samples, scale)
    assert sinks is None, "A model with sinks gets this speedup only where the Triton kernels run."
    cu_seqlens, max_seqlen = samples
    options: dict[str, Any] = {"scale": scale}
    if window is not None and window < max_seqlen - 1:
        options |= {"window_size_left": window, "window_size_right": 0}
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    # The three constants are the dropout, `is_causal` and `return_debug_mask`.
    return torch.ops.aten._flash_attention_forward(query, key, value, *lengths, 0.0, True, False, **options)[0]


@cache
def _suits_triton(head_dim: int) -> bool:
    return has_own_kernels(this_machine(), head_dim)


@dataclass(frozen=True)
class _DescribeSamples:
    head_dim: int
    window: int | None

    def __call__(self, inputs: LayerInputs, captured: _ShortRow | None) -> _ShortRow | None:
        row = inputs.batch.row
        if inputs.packed_seq_params is None or not row.is_short:
            return None
        if _suits_triton(self.head_dim):
            return _ShortRow(row.bands(self.window), inputs.batch.exchange)
        if captured:
            cu_seqlens, max_seqlen = cast(Boundaries, captured.samples)
            count = len(cu_seqlens) - 1
        else:
            # PyTorch's kernel launches thread blocks for `max_seqlen` tokens of every sample, so room costs time.
            count = math.ceil(_SAMPLE_ROOM * row.num_samples) + _SPARE_SAMPLES
            max_seqlen = min(math.ceil(_LENGTH_ROOM * row.max_seqlen), SHORT_SAMPLE)
        if row.num_samples > count or row.max_seqlen > max_seqlen:
            return None
        return _ShortRow(Boundaries(row.padded_cu_seqlens(count), max_seqlen), inputs.batch.exchange)


class _ShortAttention:
    """Stands in for the `forward` of `core_attention`, and calls the original unless all samples are short."""

    def __init__(self, core_attention: Any, cp_group: ProcessGroup) -> None:
        self.kernels: set[str] = set()
        self.window = upstream.sliding_window(core_attention)
        self._module = core_attention
        self._original = core_attention.forward
        self._scale = core_attention.softmax_scale
        self._cp_group = cp_group

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        packing = kwargs.get("packed_seq_params")
        batch = token_layout(packing, (len(query), 1), self._cp_group, query.device) if packing else None
        if batch is None or not batch.row.is_short:
            return self._original(query, key, value, *args, **kwargs)
        row = _ShortRow(samples_of(batch.row, query.size(2), self.window), batch.exchange)
        return self.on_short_samples(row, query, key, value)

    def on_short_samples(self, row: _ShortRow, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        samples, exchange = row
        self.kernels.add("Triton attention" if isinstance(samples, Bands) else "PyTorch FlashAttention")
        sinks = self._module.softmax_offset
        if exchange is None:
            return attend(query, key, value, sinks, samples, self._scale, self.window).flatten(1)
        query, key, value = _shard_by_heads(exchange, query, key, value)
        if sinks is not None:
            sinks = sinks.chunk(self._cp_group.size())[self._cp_group.rank()]
        context = attend(query, key, value, sinks, samples, self._scale, self.window)
        return exchange.to_tokens(context.flatten(1))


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
