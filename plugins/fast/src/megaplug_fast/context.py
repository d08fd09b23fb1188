"""What one micro-batch knows: where its samples lie, which tokens are this rank's, and which are supervised."""

import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary

from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.rows import Row, upload

_BY_PACKING: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""Core hands each layer its micro-batch's `PackedSeqParams`, even when it recomputes, so that is the key."""


class Layout(NamedTuple):
    """A micro-batch before context parallelism cuts it. Core's stream has `width` sequences, interleaved."""

    offsets: Tensor
    """Where the samples of a sequence start, with their padding."""
    length: int
    width: int = 1
    row_lengths: Sequence[int] = ()
    """Of the packed rows that were merged into the one sequence."""
    blanks: Sequence[range] = ()


class Supervised(NamedTuple):
    last_layer: Any
    tokens: Tensor
    """The only ones whose output of that layer is read."""


class MicroBatch:
    def __init__(self, layout: Layout, context_group: ProcessGroup, device: torch.device) -> None:
        self._layout, self._group, self._device = layout._replace(offsets=layout.offsets.cpu()), context_group, device
        self.width, self.merged = layout.width, len(layout.row_lengths) or 1
        self.supervised: Supervised | None = None
        self._spare: weakref.ref[Tensor] | None = None
        self._cos_sin: tuple[Tensor, Tensor] | None = None

    def attach(self, packing: Any) -> None:
        _BY_PACKING[packing] = self

    def give_up(self, stream: Tensor) -> None:
        """Nothing has kept this layer's output for the backward pass, so the next layer may overwrite it."""
        self._spare = weakref.ref(stream)

    def may_overwrite(self, stream: Tensor) -> bool:
        return self._spare is not None and self._spare() is stream

    @cached_property
    def row(self) -> Row:
        """All the samples, in their own order."""
        offsets, length, width, _, blanks = self._layout
        return Row(offsets if width == 1 else torch.arange(width) * length, length * width, self._device, blanks)

    @cached_property
    def exchange(self) -> Exchange | None:
        """None where the stream is all the samples in their own order."""
        if self._group.size() == self.width == 1:
            return None
        orders = (self._gathered, np.argsort(self._gathered))
        return Exchange(self._group, *(upload(torch.from_numpy(order), self._device) for order in orders))

    @cached_property
    def sequences(self) -> Tensor:
        """For each token of this context-parallel rank, the number of its row: merged, or interleaved."""
        ends = np.cumsum(self._layout.row_lengths or [self._layout.length] * self.width)
        numbers = np.searchsorted(ends, self._mine, "right").astype(np.int32)
        return upload(torch.from_numpy(numbers), self._device)

    def cos_sin(self, angles: Tensor, packed: bool) -> Tensor:
        """The cosines and sines of this rank's tokens, from Core's rotary angles, which list every pair twice.

        For packed rows those are by position in the sample. Otherwise they are already cut to this rank's.
        """
        if self._cos_sin is None or self._cos_sin[0].data_ptr() != angles.data_ptr():
            pairs = angles.flatten(1)[:, : angles.size(-1) // 2].float()
            mine = pairs.index_select(0, self._positions) if packed else pairs.repeat_interleave(self.width, 0)
            self._cos_sin = angles, torch.stack([mine.cos(), mine.sin()], dim=1)
        return self._cos_sin[1]

    @property
    def _positions(self) -> Tensor:
        if self.exchange is None:
            return self.row.positions
        return self.row.positions.index_select(0, self.exchange.gathered.chunk(self._group.size())[self._group.rank()])

    @property
    def _mine(self) -> np.ndarray:
        return np.split(self._gathered, self._group.size())[self._group.rank()]

    @cached_property
    def _gathered(self) -> np.ndarray:
        """Context parallelism cuts a sample into two pieces for each rank, and deals them out there and back."""
        (offsets, length, width, *_), ranks = self._layout, self._group.size()
        steps = np.arange(length)
        if ranks > 1:
            bounds = np.append(offsets.numpy().ravel(), length)
            starts, lengths = (each.repeat(np.diff(bounds)) for each in (bounds[:-1], np.diff(bounds)))
            pieces = (steps - starts) * 2 * ranks // lengths
            steps = np.argsort(np.minimum(pieces, 2 * ranks - 1 - pieces), kind="stable")
        return (steps[:, None] + np.arange(width) * length).ravel()


def micro_batch(packing: Any, shape: tuple[int, int], context_group: ProcessGroup, device: torch.device) -> MicroBatch:
    """`shape` is the length and the number of this context-parallel rank's sequences.

    For packed rows, unless `host_batch` came first, this waits for the device, once.
    """
    length = shape[0] * context_group.size()
    if packing is None:
        return _unpacked(length, shape[1], context_group, device)
    if packing not in _BY_PACKING:
        offsets = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
        MicroBatch(Layout(offsets, length), context_group, device).attach(packing)
    return _BY_PACKING[packing]


@lru_cache(maxsize=16)
def _unpacked(length: int, width: int, context_group: ProcessGroup, device: torch.device) -> MicroBatch:
    return MicroBatch(Layout(torch.tensor([0]), length, width), context_group, device)
