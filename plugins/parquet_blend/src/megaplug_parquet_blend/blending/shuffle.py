"""A seeded permutation that is computed, not stored, and depends on no library's generator."""

import hashlib
import struct
from typing import Any

import numpy as np

_WORD = 2**64 - 1


class Shuffle:
    """A Feistel network on the next power of four, applied again until it lands below `size`."""

    def __init__(self, size: int, *seed: object) -> None:
        self.size = size
        self._bits = max(2, ((size - 1).bit_length() + 1) // 2)
        self._keys = struct.unpack("<8Q", hashlib.blake2b("/".join(map(str, seed)).encode()).digest())

    def __call__[T: (int, np.ndarray)](self, index: T) -> T:
        if isinstance(index, np.ndarray):
            values = self._scramble(index.astype(np.uint64))
            while len(outside := np.flatnonzero(values >= self.size)):
                values[outside] = self._scramble(values[outside])
            return values.astype(np.int64)
        while (index := self._scramble(index)) >= self.size:
            pass
        return index

    def _scramble(self, value: Any) -> Any:
        bits = self._bits
        low = (1 << bits) - 1
        left, right = value >> bits, value & low
        for key in self._keys:
            mixed = ((right ^ key) * 0x9E3779B97F4A7C15) & _WORD
            mixed = ((mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93) & _WORD
            left, right = right, (left + (mixed >> (64 - bits))) & low
        return (left << bits) | right
