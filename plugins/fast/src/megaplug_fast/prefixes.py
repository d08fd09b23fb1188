"""Find the prefixes that several samples of a packed row have in common. This runs on the CPU."""

from itertools import pairwise

import numpy as np

_TOKEN_MULTIPLE = 128
"""FP8 GEMMs need a multiple of 16 tokens, and with few different shapes cuBLAS has few searches to make."""


def representatives(tokens: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Return the index of each token's representative, which is the token that is computed in its place.

    The two samples are equal from their start up to and including these tokens. A representative represents itself.
    """
    positions = np.arange(len(tokens))
    chosen = positions.copy()
    # After sorting, the earlier sample with the longest common prefix is always the previous one.
    samples = sorted(pairwise(boundaries.tolist()), key=lambda sample: tokens[slice(*sample)].tobytes())
    for (earlier, earlier_end), (start, end) in pairwise(samples):
        length = min(earlier_end - earlier, end - start)
        differs = tokens[earlier : earlier + length] != tokens[start : start + length]
        common = differs.argmax() if differs.any() else length
        chosen[start : start + common] = chosen[earlier : earlier + common]
    # A few copies are computed after all, to round the number of representatives up.
    copies = np.flatnonzero(chosen != positions)
    extra = copies[: (len(copies) - len(tokens)) % _TOKEN_MULTIPLE]
    chosen[extra] = extra
    return chosen
