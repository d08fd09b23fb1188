"""Pack a step's prompts and answers into a fixed number of rows, in the THD format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch

_WIDTH_MULTIPLE = 64
"""Rows of few different lengths let the allocator and the kernels' caches be reused."""

_MIN_PROMPTS_PER_RANK = 4
"""With fewer, ranks that got whole prompts would differ much in their tokens, so the answers are dealt one by one."""


@dataclass(frozen=True)
class Sample:
    prompt: Sequence[int]
    answer: Sequence[int]
    """Only the answer's tokens are supervised."""

    per_token: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each of these columns is [answer's tokens, ...]."""

    per_sample: Mapping[str, float] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """The last token is only a label, so it takes no position."""
        return len(self.prompt) + len(self.answer) - 1


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _by_rank(samples: Sequence[Sample], dp_size: int) -> list[Sample]:
    """Deal the samples to the ranks, longest first, and return one rank's after another's.

    A prompt's answers stay together where they can, so that the speedup `shared_prefixes` computes it once.
    """
    groups = [list(group) for _, group in groupby(samples, lambda sample: sample.prompt)]
    if dp_size > 1 and len(groups) < _MIN_PROMPTS_PER_RANK * dp_size:
        groups = [[sample] for sample in samples]
    groups.sort(key=lambda group: -sum(sample.length for sample in group))
    piles: list[list[Sample]] = [[] for _ in range(dp_size)]
    for index, group in enumerate(groups):
        # Every second round goes backwards, or the first rank would always get the longest.
        round_index, turn = divmod(index, dp_size)
        piles[-1 - turn if round_index % 2 else turn] += group
    return [sample for pile in piles for sample in pile]


class PackedRows:
    """The rows of one step, or of one validation. A rank builds only those that it reads.

    No row gets more than its share of the samples, so the samples fit whenever the longest possible ones would.
    """

    def __init__(
        self, samples: Sequence[Sample], count: int, dp_size: int, *, seq_length: int, multiple: int, is_full: bool
    ) -> None:
        """Each sample is padded to a `multiple`. With `is_full`, every row is padded to `seq_length`."""
        self._like = samples[0]
        self._multiple = multiple
        ordered = _by_rank(samples, dp_size)
        # The loader gives the data-parallel ranks one row each, in turn.
        self._rows: list[list[Sample]] = [[] for _ in range(count)]
        for place, row in enumerate(sorted(range(count), key=lambda row: row % dp_size)):
            self._rows[row] = ordered[len(ordered) * place // count : len(ordered) * (place + 1) // count]

        # The rows that the ranks run at the same time have one length, which some MoE dispatchers need.
        self._widths: list[int] = []
        for rows in batched(self._rows, dp_size):
            fullest = max(sum(round_up(sample.length, multiple) for sample in row) for row in rows)
            assert fullest <= seq_length
            rounded = round_up(max(fullest, 1), math.lcm(_WIDTH_MULTIPLE, multiple))
            self._widths += [seq_length if is_full else min(rounded, seq_length)] * len(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Return the columns of a micro-batch of this one row. A row without samples gets one with no answer."""
        samples = self._rows[row] or [Sample([0, 0], [])]
        slots = [round_up(sample.length, self._multiple) for sample in samples]
        lengths = [sample.length for sample in samples]
        width = self._widths[row]
        columns = self._token_columns(samples, np.cumsum([0, *slots[:-1]]), width)
        if tail := width - sum(slots):
            slots.append(tail)
            # Bridge counts the tail as a sample, unless the row also has boundaries with padding.
            lengths.append(0 if self._multiple > 1 else tail)

        for name in self._like.per_sample:
            values = [sample.per_sample.get(name, 0) for sample in samples]
            columns[name] = np.pad(np.array(values, np.float32), (0, len(slots) - len(samples)))
        columns["cu_seqlens_q"] = columns["cu_seqlens_kv"] = np.cumsum([0, *lengths], dtype=np.int32)
        columns["max_seqlen_q"] = columns["max_seqlen_kv"] = np.array([max(slots)], np.int32)
        if self._multiple > 1:
            columns["cu_seqlens_q_padded"] = columns["cu_seqlens_kv_padded"] = np.cumsum([0, *slots], dtype=np.int32)
        tensors = {name: torch.from_numpy(column)[None] for name, column in columns.items()}
        return tensors | {"attention_mask": None, "pad_between_seqs": lengths != slots}

    def _token_columns(self, samples: Sequence[Sample], starts: np.ndarray, width: int) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {
            name: np.zeros(width, np.int64) for name in ("tokens", "labels", "loss_mask", "position_ids")
        }
        columns["padding_mask"] = np.ones(width, bool)
        for name, values in self._like.per_token.items():
            columns[name] = np.zeros((width, *values.shape[1:]), values.dtype)

        for sample, start in zip(samples, starts, strict=True):
            ids = [*sample.prompt, *sample.answer]
            end = start + sample.length
            columns["tokens"][start:end] = ids[:-1]
            columns["labels"][start:end] = ids[1:]
            columns["position_ids"][start:end] = np.arange(sample.length)
            columns["padding_mask"][start:end] = False
            # These positions have the answer's tokens as their labels.
            answer = slice(end - len(sample.answer), end)
            columns["loss_mask"][answer] = 1
            for name, values in sample.per_token.items():
                columns[name][answer] = values
        return columns
