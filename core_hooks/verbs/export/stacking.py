"""Let Bridge join and stack experts without copying them, by keeping them side by side in one block of memory."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class StackMemory:
    """This gives a freed stack's memory to the next one. malloc would split such a block, and then need another."""

    def __init__(self) -> None:
        self._spare_blocks: dict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        spare = self._spare_blocks[size]
        block = spare.pop() if spare else torch.empty(size, dtype=torch.uint8)
        memory = (ctypes.c_char * size).from_address(block.data_ptr())
        weakref.finalize(memory, spare.append, block)  # This runs once the stack and all its views are freed.
        return torch.frombuffer(memory, dtype=dtype).view(shape)


def joining_without_copies[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items. While each is made, `torch.cat` and `torch.stack` return a view of tensors that are adjacent.

    So the code that makes them must not change such a result in place while it still needs the parts.
    """
    while True:
        try:
            yield _next_with_views(items)
        except StopIteration:
            return


def _next_with_views[Item](items: Iterator[Item]) -> Item:
    with _JoinAsView():
        return next(items)


class _JoinAsView(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.stack) and len(args) == 1 and kwargs in ({}, {"dim": 0}):
            parts = args[0]
            if _are_adjacent(parts):
                stacked = _view_of_all(parts)
                return stacked if func is torch.stack else stacked.flatten(0, 1)
        return func(*args, **kwargs)


def _are_adjacent(parts: Sequence[Tensor]) -> bool:
    """Say whether these are several contiguous matrices of one shape and type, in order and without gaps."""
    if len(parts) < 2 or not parts[0].numel():
        return False
    if not all(part.is_cpu and part.ndim == 2 and part.is_contiguous() for part in parts):
        return False
    return all(
        (after.shape, after.dtype) == (before.shape, before.dtype)
        and after.data_ptr() == before.data_ptr() + before.nbytes
        for before, after in pairwise(parts)
    )


def _view_of_all(parts: Sequence[Tensor]) -> Tensor:
    """Stack adjacent tensors. `as_strided` would not do, since each tensor of a mapped file has its own storage."""
    first = parts[0]
    memory: Any = (ctypes.c_char * (len(parts) * first.nbytes)).from_address(first.data_ptr())
    memory.storages = [part.untyped_storage() for part in parts]  # The view keeps `memory` alive, and so these.
    return torch.frombuffer(memory, dtype=first.dtype).view(len(parts), *first.shape)
