"""Frozen matrices that are held in FP8 alone."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from megaplug_fast.kernels.fp8 import Fp8

_STORED = WeakTensorKeyDictionary()


def store(weight: Tensor) -> Fp8:
    _STORED[weight] = Fp8.of(weight)
    return _STORED[weight]


def stored(weight: Tensor) -> Fp8 | None:
    return _STORED.get(weight)
