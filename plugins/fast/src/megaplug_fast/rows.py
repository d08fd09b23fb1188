"""Where the samples of a packed row lie, worked out once a micro-batch and on the host."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

SHORT = 1024
"""Samples of up to this many tokens get kernels of their own."""

_PADDING_PIECE, _CHUNK = 256, 64


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the work that the device has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16


class Row:
    """Padding between samples counts as the end of the sample before it, and padding at the end as samples.

    `blanks` are stretches known to hold only padding. They become short samples, so that a half-empty row needs no
    other kernels than a full one.
    """

    def __init__(self, offsets: Tensor, tokens: int, device: torch.device, blanks: Sequence[range] = ()) -> None:
        ends = [*(start for blank in blanks for start in blank[::_PADDING_PIECE]), tokens]
        self._bounds = np.unique(np.append(offsets.cpu().numpy().ravel(), ends)).astype(np.int32)
        self._lengths, self._device = np.diff(self._bounds), device
        self.tokens, self.longest = tokens, int(self._lengths.max())
        self._joined: dict[int, Row] = {}

    @cached_property
    def host_offsets(self) -> Tensor:
        """Without empty samples."""
        return torch.from_numpy(self._bounds)

    @cached_property
    def offsets(self) -> Tensor:
        return upload(self.host_offsets, self._device)

    @cached_property
    def positions(self) -> Tensor:
        """Each token's place in its sample."""
        starts = self._bounds[:-1].repeat(self._lengths)
        return upload(torch.from_numpy(np.arange(self.tokens, dtype=np.int32) - starts), self._device)

    @cached_property
    def samples(self) -> Tensor:
        """Each token's sample."""
        numbers = np.arange(len(self._lengths), dtype=np.int32)
        return upload(torch.from_numpy(numbers.repeat(self._lengths)), self._device)

    def joined(self, count: int) -> "Row":
        """Short samples as at most `count` runs of neighbours, the longest with as few chunks as can be."""
        if self.longest > SHORT or not 0 < count < len(self._lengths):
            return self
        if count not in self._joined:
            limit, ends = self.tokens // count // _CHUNK * _CHUNK, [0]
            while ends[-1] < self.tokens:
                limit, ends = limit + _CHUNK, [0]
                for _ in range(count):
                    ends.append(int(self._bounds[np.searchsorted(self._bounds, ends[-1] + limit, "right") - 1]))
            self._joined[count] = Row(torch.from_numpy(np.array(ends)), self.tokens, self._device)
        return self._joined[count]
