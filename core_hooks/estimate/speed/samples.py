"""The lengths of the samples that share a packed row, on which the cost of attention depends."""

from collections.abc import Mapping


class SampleLengths:
    """A histogram that maps a length in tokens to its frequency. Only the ratios of the frequencies matter."""

    def __init__(self, counts: Mapping[int, float]) -> None:
        self._counts = counts
        self._tokens = sum(length * count for length, count in counts.items())
        self._mean_keys_by_window: dict[int | None, float] = {}
        self.mean = self._tokens / sum(counts.values())

    @property
    def token_weighted_mean(self) -> float:
        """The mean over all tokens of the length of the token's sample."""
        return 2 * self.mean_keys(None)

    def mean_keys(self, window: int | None) -> float:
        """Return how many keys a query attends to, on average over all tokens, under a causal mask."""
        if window not in self._mean_keys_by_window:
            pairs = sum(_attended_pairs(length, window) * count for length, count in self._counts.items())
            self._mean_keys_by_window[window] = pairs / self._tokens
        return self._mean_keys_by_window[window]


def _attended_pairs(length: int, window: int | None) -> float:
    """Count one sample's pairs of a query and a key. Its first queries see less than a whole window."""
    reach = min(window or length, length)
    return reach * (length - reach / 2)
