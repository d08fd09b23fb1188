"""A scaled FP8 matrix in a wider type, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv

_BLOCK = 4096


def widen(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.empty_like(values, dtype=dtype)
    _widen[(cdiv(values.numel(), _BLOCK),)](values, scale, wide, values.numel(), _BLOCK)
    return wide


@triton.jit
def _widen(values: tl.tensor, scale: tl.tensor, wide: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(wide + at, tl.load(values + at, at < count).to(tl.float32) * tl.load(scale), at < count)
