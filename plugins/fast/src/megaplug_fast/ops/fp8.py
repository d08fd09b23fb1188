"""Matrices held in FP8 alone."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_TYPE = torch.float8_e4m3fn
_STORED = WeakTensorKeyDictionary()


class Fp8(NamedTuple):
    """A matrix is `values * scale`.

    The scale is a power of two. So BF16 holds the product exactly, and a weight rounds alike in any rank's share of its
    matrix, unless it is some 15,000 times smaller than the largest there.
    """

    values: Tensor
    scale: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        largest = torch.linalg.vector_norm(weight, torch.inf).float()
        scale = torch.exp2(torch.frexp(largest / torch.finfo(_TYPE).max).exponent.float())
        return cls((weight / scale).to(_TYPE), scale)


def store(weight: Tensor) -> Fp8:
    _STORED[weight] = Fp8.of(weight)
    return _STORED[weight]


def stored(weight: Tensor) -> Fp8 | None:
    return _STORED.get(weight)
