"""Add LoRA's updates to the weights, and measure how much of them the export's precision keeps."""

from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import lru_cache
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

from core_hooks.upstream.adapters import Factors
from core_hooks.weights.background import new_pool

_BLOCK_ELEMENTS = 2**20
"""A thread merges this many elements of a weight at a time. With fewer, the threads mostly wait for Python's GIL."""

_WEIGHTS_PER_BLOCK = 4
"""One product of a shared adapter's factors serves this many experts. More would leave too few blocks for threads."""


@dataclass(frozen=True)
class Update:
    """This says to add lora_b @ lora_a to each of `weights`, which are [out, in]."""

    factors: Factors
    weights: Sequence[Tensor]
    results: Sequence[Tensor]
    """Each takes the sum for its weight, and may be that weight itself."""

    magnitude: Tensor | None = None
    """DoRA sets each row's norm to this. It is [out]."""


class Merger:
    """This merges LoRA in FP32, so that each weight is rounded only once."""

    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` is the type in which the export stores its weights."""
        self._dtype = dtype
        self._update_squared = 0.0
        self._error_squared = 0.0
        self._spare_memory: SimpleQueue[Tensor] = SimpleQueue()
        self._pool = lru_cache(maxsize=1)(new_pool)

    @property
    def surviving_share(self) -> float:
        """Return 1 - |error|² / |update|² over all the weights merged so far, and at least 0.

        The error is round(base + update) - round(base) - update, where `round` converts to the export's type.
        Near its minimum the loss is quadratic, so squares estimate the share of training's gain that is left.
        """
        if not self._update_squared:
            return 1.0
        return max(0.0, 1 - self._error_squared / self._update_squared)

    def merge(self, updates: Sequence[Update]) -> None:
        """Merge the updates block by block, on as many threads as torch may use."""
        pool = self._pool(torch.get_num_threads())
        blocks = [pool.submit(self._merge_block, *block) for update in updates for block in _blocks_of(update)]
        wait(blocks)
        for block in blocks:
            update_squared, error_squared = block.result()
            self._update_squared += update_squared
            self._error_squared += error_squared

    def _merge_block(self, part: Update, rows: slice) -> tuple[float, float]:
        """Merge those rows of each weight, and return |update|² and |error|²."""
        shape = part.weights[0][rows].shape
        try:
            memory = self._spare_memory.get_nowait()
        except Empty:
            memory = torch.empty(0)
        base, update, merged, scratch = memory.resize_(4, *shape)
        rounding_buffer = scratch.view(-1).view(self._dtype)[: shape.numel()].view(shape)

        update_squared = error_squared = 0.0
        torch.mm(part.factors.b[rows], part.factors.a, out=update)
        for weight, whole_result in zip(part.weights, part.results, strict=True):
            base.copy_(weight[rows])
            torch.add(base, update, out=merged)
            if part.magnitude is not None:
                merged *= (part.magnitude[rows] / merged.norm(dim=1))[:, None]
                torch.sub(merged, base, out=update)
            result = whole_result[rows].copy_(merged)
            if self._dtype == torch.float32:
                continue

            rounded = result
            if result.dtype != self._dtype:  # The export rounds this weight later, and would round the base too.
                rounded = rounding_buffer
                rounded.copy_(base)
                base.copy_(rounded)
                rounded.copy_(merged)
            # The buffer of `merged` is free now, and takes the error.
            error = merged.copy_(rounded).sub_(base).sub_(update).view(-1)
            error_squared += float(error @ error)
        if self._dtype != torch.float32:
            update_squared = len(part.weights) * float(update.view(-1) @ update.view(-1))
        self._spare_memory.put(memory)
        return update_squared, error_squared


def _blocks_of(update: Update) -> Iterator[tuple[Update, slice]]:
    """Split an update into blocks. Each is the update of a few of its weights, and the rows to merge."""
    height, width = update.weights[0].shape
    block_rows = max(1, _BLOCK_ELEMENTS // width)
    # DoRA's update depends on the weight, so no two weights share it.
    weight_count = _WEIGHTS_PER_BLOCK if update.magnitude is None else 1
    for first in range(0, len(update.weights), weight_count):
        chosen = slice(first, first + weight_count)
        part = replace(update, weights=update.weights[chosen], results=update.results[chosen])
        for start in range(0, height, block_rows):
            yield part, slice(start, start + block_rows)
