"""Fit the sequence length, the global batch size and the validation to the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

_TARGET_STEPS = 200
"""The batch is sized so that an epoch of a small dataset gives about this many optimizer steps."""

_MAX_TOKENS_PER_STEP = {"sft": 65_536, "pretrain": 524_288}

_MIN_SEQ_LENGTH = 128
_USUAL_SEQ_LENGTH = 4096
"""Longer packed rows are no faster, so they are chosen only for samples that need them."""

_LONG_SEQ_LENGTH = 16_384
_OUTLIER_SHARE = 0.01
"""Beyond `_LONG_SEQ_LENGTH`, this share of the samples may be dropped, so that they do not set a run's memory."""

_LONG_ROW_STEP = 8192
"""A long row is a multiple of this. The next power of two could take twice the memory that the samples need."""

_VALIDATION_SHARE = 0.02
_MAX_VALIDATION_TOKENS = 1_000_000
_VALIDATIONS_PER_RUN = 5
_MIN_INTERVAL = 10
_MAX_INTERVAL = 500


@dataclass(frozen=True)
class Lengths:
    """This is a histogram of the samples' lengths."""

    counts: Mapping[int, int]
    """This maps a length in tokens to the number of samples that have it."""

    @property
    def samples(self) -> int:
        return sum(self.counts.values())

    @property
    def tokens(self) -> int:
        return sum(length * count for length, count in self.counts.items())

    @property
    def longest(self) -> int:
        return max(self.counts)

    def count_longer_than(self, seq_length: int) -> int:
        return sum(count for length, count in self.counts.items() if length > seq_length)

    def up_to(self, seq_length: int) -> "Lengths":
        """Return the histogram without the samples that are longer than `seq_length`."""
        return Lengths({length: count for length, count in self.counts.items() if length <= seq_length})

    def quantile(self, share: float) -> int:
        lengths = sorted(self.counts)
        threshold = share * self.samples
        totals = accumulate(self.counts[length] for length in lengths)
        return next(length for length, total in zip(lengths, totals, strict=True) if total >= threshold)


def tokens_per_step(lengths: Lengths, task: str) -> int:
    ideal = max(1, lengths.tokens / _TARGET_STEPS)
    return min(_MAX_TOKENS_PER_STEP[task], 2 ** round(math.log2(ideal)))


def choose_seq_length(lengths: Lengths, task: str, ranks: int, max_positions: int | None) -> int:
    """Return a length that suits every parallel layout, but at most the positions that the model has."""
    tokens_per_rank = tokens_per_step(lengths, task) // ranks
    needed = max(_MIN_SEQ_LENGTH, min(_USUAL_SEQ_LENGTH, tokens_per_rank))
    # Pretraining splits documents across rows. Any other sample has to fit in one row.
    if task != "pretrain":
        outlier_limit = max(_LONG_SEQ_LENGTH, lengths.quantile(1 - _OUTLIER_SHARE))
        needed = max(needed, min(lengths.longest, outlier_limit))
    power_of_two = 1 << (needed - 1).bit_length()
    row = min(power_of_two, math.ceil(needed / _LONG_ROW_STEP) * _LONG_ROW_STEP)
    return min(row, max_positions) if max_positions else row


def can_drop_outliers(lengths: Lengths, seq_length: int) -> bool:
    """Say whether some samples are longer than a row, and they are few enough to drop without being asked to."""
    return 0 < lengths.count_longer_than(seq_length) <= _OUTLIER_SHARE * lengths.samples


def choose_batch_size(lengths: Lengths, task: str, seq_length: int, multiple: int) -> int:
    """Return the global batch size, in rows. `multiple` is the number of rows in one micro-batch of all ranks."""
    return multiple * max(1, round(tokens_per_step(lengths, task) / (seq_length * multiple)))


def choose_validation_share(lengths: Lengths) -> float:
    return _round_to_one_digit(min(_VALIDATION_SHARE, _MAX_VALIDATION_TOKENS / lengths.tokens))


def choose_interval(steps: float) -> int:
    """Return the number of steps between two validations, and between two checkpoints."""
    interval = min(max(steps / _VALIDATIONS_PER_RUN, _MIN_INTERVAL), _MAX_INTERVAL)
    return int(_round_to_one_digit(interval))


def _round_to_one_digit(value: float) -> float:
    return float(f"{value:.1g}")
