"""The samples of a loader's batch, found on the host so that the GPU never waits for it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

_OFFSETS = ("cu_seqlens_q_padded", "cu_seqlens_q", "cu_seqlens")


@dataclass(frozen=True)
class Sample:
    """One with supervised tokens."""

    row: int
    start: int
    supervised: np.ndarray
    """The places of those tokens in the row."""


def samples_of(batch: Mapping[str, Any]) -> Iterator[Sample]:
    offsets = next((batch[key] for key in _OFFSETS if batch.get(key) is not None), None)
    for row, mask in enumerate(masks := batch["loss_mask"].cpu().numpy()):
        starts = np.zeros(1, int) if offsets is None else offsets.cpu().numpy().reshape(len(masks), -1)[row]
        starts = starts[starts >= 0]  # Bridge fills `cu_seqlens` up with -1
        places = mask.nonzero()[0]
        cuts = [*places.searchsorted(starts).tolist(), len(places)]
        for start, (first, last) in zip(starts.tolist(), pairwise(cuts), strict=True):
            if first < last:
                yield Sample(row, start, places[first:last])


def keyed_samples(batch: Mapping[str, Any]) -> Iterator[tuple[int, Sample]]:
    """A key covers all that the sample's log-probabilities depend on, and neither its padding nor its place."""
    tokens, labels = (batch[name].cpu().numpy().astype(np.int64, copy=False) for name in ("tokens", "labels"))
    for sample in samples_of(batch):
        row, start, places = sample.row, sample.start, sample.supervised
        content = [[len(places)], places - start, labels[row, places], tokens[row, start : places[-1] + 1]]
        yield xxhash.xxh3_64_intdigest(np.concatenate(content).tobytes()), sample
