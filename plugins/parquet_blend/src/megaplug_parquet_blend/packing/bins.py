"""Group a stream of sequences into full rows, holding only a window of them."""

import random
from collections.abc import Iterable, Iterator, Sized

import numpy as np

_WINDOW_TOKENS = 1 << 20
_WINDOW_ROWS = 128


def fill_rows[S: Sized](sequences: Iterable[S], capacity: int) -> Iterator[list[S]]:
    """A sequence takes one position less than it has tokens, since its last token is only a label."""
    window = max(_WINDOW_TOKENS, _WINDOW_ROWS * capacity)
    generator = random.Random(0)
    held: list[S] = []
    size = 0
    for sequence in sequences:
        held.append(sequence)
        size += len(sequence)
        if size >= window:
            rows = _pack(held, capacity, generator)
            # The emptiest rows get another chance among the sequences to come.
            rows.sort(key=lambda row: sum(map(len, row)) - len(row))
            again = len(rows) // 8
            held = [sequence for row in rows[:again] for sequence in row]
            size = sum(map(len, held))
            yield from generator.sample(rows[again:], len(rows) - again)
    rows = _pack(held, capacity, generator)
    yield from generator.sample(rows, len(rows))


def _pack[S: Sized](sequences: list[S], capacity: int, generator: random.Random) -> list[list[S]]:
    """Open each row with the longest sequence left, add others at random, and close it with the best fit.

    Sorting by length would fill rows as well, but would give each step samples of one length.
    """
    if not sequences:
        return []
    by_length: dict[int, list[S]] = {}
    for sequence in generator.sample(sequences, len(sequences)):
        by_length.setdefault(len(sequence) - 1, []).append(sequence)
    draws = [len(sequence) - 1 for sequence in generator.sample(sequences, len(sequences))]
    left = np.bincount(draws, minlength=capacity + 1)
    reserve = int(1.5 * np.median(draws))
    rows = []
    for longest in sorted(by_length, reverse=True):
        while left[longest]:
            lengths, gap = [longest], capacity - longest
            left[longest] -= 1
            while draws and gap - draws[-1] >= reserve:
                if left[length := draws.pop()]:
                    lengths.append(length)
                    left[length] -= 1
                    gap -= length
            while fit := _best_fit(left, gap):
                lengths.append(fit)
                left[fit] -= 1
                gap -= fit
            rows.append([by_length[length].pop() for length in generator.sample(lengths, len(lengths))])
    return rows


def _best_fit(left: np.ndarray, gap: int) -> int:
    """A length that closes the gap alone or with a second, else the longest that fits, else 0."""
    if not gap or left[gap]:
        return gap
    fitting = np.flatnonzero(left[:gap])
    if not len(fitting):
        return 0
    partners = left[gap - fitting] - (2 * fitting == gap)
    return int(fitting[np.argmax(partners * left[fitting])] if partners.any() else fitting[-1])
