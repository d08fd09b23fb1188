"""Where the samples of a packed row lie. It is worked out on the CPU, once for a micro-batch."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SHORT_SAMPLE = 1024
"""Rows whose samples all have at most this many tokens get kernels of their own."""

_PADDING_SAMPLE = 256
"""Padding is cut into samples of this many tokens."""

SCAN_CHUNK = 64
"""The GDN kernels go through a sequence in chunks of this many tokens."""


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that it has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


@cache
def sm_count(device: torch.device) -> int:
    """Return the GPU's number of streaming multiprocessors. A CPU counts as a small GPU."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16


class Bands(NamedTuple):
    """Describes which keys each query of a row sees. Both tensors are [tokens], and never decrease."""

    first_keys: Tensor
    """This holds the first token that each query sees. The last is the query itself."""
    query_ends: Tensor
    """This holds the token after the last query that sees each key."""


class Chunks(NamedTuple):
    """Describes a scan's segments and their chunks, in shapes that depend only on the row's length."""

    cu_seqlens: Tensor
    """This is [segments + 1]. The last segments may be empty."""
    offsets: Tensor
    """This is [segments + 1], and holds the number of chunks before each segment."""
    indices: Tensor
    """This is [chunks, 2], and holds each chunk's segment and its index in that. The spare chunks repeat the last."""


class Row:
    """Padding between samples counts as the end of the sample before it.

    The ranges in `padding` become short samples of their own, so a half-empty row needs the same kernels as a full one.
    """

    def __init__(self, cu_seqlens: Tensor, tokens: int, device: torch.device, padding: Sequence[range] = ()) -> None:
        padding_starts = [start for positions in padding for start in positions[::_PADDING_SAMPLE]]
        boundaries = np.append(cu_seqlens.cpu().numpy().ravel(), [*padding_starts, tokens])
        # `unique` sorts the boundaries, and drops the samples that are empty.
        self._boundaries = np.unique(boundaries).astype(np.int32)
        self._lengths = np.diff(self._boundaries)
        self._device = device
        self._coalesced: dict[int, Row] = {}
        self._bands: dict[int | None, Bands] = {}
        self.tokens = tokens
        self.max_seqlen = int(self._lengths.max())

    @property
    def is_short(self) -> bool:
        return self.max_seqlen <= SHORT_SAMPLE

    @property
    def num_samples(self) -> int:
        return len(self._lengths)

    @cached_property
    def cpu_cu_seqlens(self) -> Tensor:
        return torch.from_numpy(self._boundaries)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return self._upload(self._boundaries)

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position in its sample."""
        starts = self._boundaries[:-1].repeat(self._lengths)
        return self._upload(np.arange(self.tokens, dtype=np.int32) - starts)

    @cached_property
    def sample_ids(self) -> Tensor:
        """The index of each token's sample."""
        return self._upload(np.arange(self.num_samples, dtype=np.int32).repeat(self._lengths))

    def bands(self, window: int | None) -> Bands:
        """A query sees itself and the `window` tokens before it. With None, it sees all earlier ones of its sample."""
        if window not in self._bands:
            token_ids = np.arange(self.tokens, dtype=np.int32)
            reach = self.tokens if window is None else window
            first_keys = np.maximum(self._boundaries[:-1].repeat(self._lengths), token_ids - reach)
            query_ends = np.minimum(self._boundaries[1:].repeat(self._lengths), token_ids + reach + 1)
            self._bands[window] = Bands(self._upload(first_keys), self._upload(query_ends))
        return self._bands[window]

    def padded_cu_seqlens(self, count: int) -> Tensor:
        """Return the boundaries of `count` samples, of which the last are empty."""
        return self._upload(self._padded_boundaries(count))

    def chunks(self, count: int) -> Chunks:
        """Describe the row as `count` segments for a scan kernel. It must not have more samples than that."""
        boundaries = self._padded_boundaries(count)
        offsets = np.append(0, np.cumsum(-(-np.diff(boundaries) // SCAN_CHUNK)))
        # Each segment has at most one chunk that is not full.
        chunk_ids = np.minimum(np.arange(self.tokens // SCAN_CHUNK + count), offsets[-1] - 1)
        segments = np.searchsorted(offsets, chunk_ids, "right") - 1
        indices = np.stack([segments, chunk_ids - offsets[segments]], axis=1)
        return Chunks(*map(self._upload, (boundaries, offsets, indices)))

    def coalesced(self, count: int) -> "Row":
        """Return the row with neighbouring samples grouped into at most `count` sequences, if they are all short.

        A scan kernel runs one program for each sequence. So the longest gets as few chunks as is possible.
        """
        if not (self.is_short and 0 < count < self.num_samples):
            return self
        if count not in self._coalesced:
            limit = (self.tokens // count // SCAN_CHUNK + 1) * SCAN_CHUNK
            while (ends := self._group_ends(count, limit))[-1] < self.tokens:
                limit += SCAN_CHUNK
            self._coalesced[count] = Row(torch.from_numpy(np.array(ends)), self.tokens, self._device)
        return self._coalesced[count]

    def _padded_boundaries(self, count: int) -> np.ndarray:
        return np.pad(self._boundaries, (0, count - self.num_samples), "edge")

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values.astype(np.int32, copy=False)), self._device)

    def _group_ends(self, count: int, limit: int) -> list[int]:
        """Fill `count` groups in turn, each with as many samples as fit in `limit` tokens. Return their boundaries."""
        ends = [0]
        for _ in range(count):
            last_that_fits = np.searchsorted(self._boundaries, ends[-1] + limit, "right") - 1
            ends.append(int(self._boundaries[last_that_fits]))
        return ends
