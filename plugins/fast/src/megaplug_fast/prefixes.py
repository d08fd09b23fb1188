"""Find the tokens of a packed row whose samples are alike up to them. This runs on the CPU."""

from itertools import pairwise

import numpy as np

_TOKEN_MULTIPLE = 128
"""FP8 GEMMs need a multiple of 16 tokens, and with few different shapes cuBLAS has few searches to make."""


def representatives(tokens: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Return, for each token, the index of one that has the same prefix. That one is its own representative."""
    positions = np.arange(len(tokens))
    chosen = positions.copy()
    # In this order, no earlier sample has more in common with a sample than the one just before it.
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
