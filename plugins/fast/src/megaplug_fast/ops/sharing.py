"""Gather a packed row's distinct tokens, and expand them to the whole row again, for `shared_prefixes`."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from megaplug_fast.kernels.triton.row_sums import sum_ragged_rows, sum_rows
from megaplug_fast.rows import upload


class _Gather(NamedTuple):
    """Row i of the result is row `sources[i]` of the input."""

    sources: Tensor
    readers: Tensor
    """These are the result's rows, sorted by their source."""
    starts: Tensor
    """Row j of the input is read by `readers[starts[j] : starts[j + 1]]`."""

    @classmethod
    def of(cls, sources: np.ndarray, input_rows: int, device: torch.device) -> Self:
        starts = np.append(0, np.bincount(sources, minlength=input_rows).cumsum())
        arrays = (sources, np.argsort(sources, kind="stable"), starts)
        return cls(*(upload(torch.from_numpy(each.astype(np.int32)), device) for each in arrays))

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        gathered = _GatherRows.apply(self, *(each.flatten(1) for each in tensors))
        return [rows.unflatten(1, each.shape[1:]) for rows, each in zip(gathered, tensors, strict=True)]


class Sharing(NamedTuple):
    """Each field is called on tensors of [tokens, ...], and returns a list of as many."""

    compact: _Gather
    """Keep the distinct tokens of the whole row."""
    expand: _Gather
    """Copy the distinct tokens to all their places in the whole row."""

    @classmethod
    def of(cls, representatives: np.ndarray, device: torch.device) -> Self:
        is_kept = representatives == np.arange(len(representatives))
        kept = np.flatnonzero(is_kept)
        places = is_kept.cumsum() - 1
        return cls(_Gather.of(kept, len(is_kept), device), _Gather.of(places[representatives], len(kept), device))


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gather: _Gather, *matrices: Tensor) -> tuple[Tensor, ...]:
        ctx.gather = gather
        return tuple(sum_rows(each.contiguous(), 1, gather.sources) for each in matrices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _, readers, starts = ctx.gather
        return None, *(sum_ragged_rows(each.contiguous(), readers, starts) for each in grads)
