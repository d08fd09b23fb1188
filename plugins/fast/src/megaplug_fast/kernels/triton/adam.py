"""AdamW on many tensors in one pass, from the unscaled gradient to the model's narrower copy of the weight."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


class Entry(NamedTuple):
    """Contiguous tensors of one size. The first four are FP32."""

    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    copy: Tensor | None


def update(entries: Sequence[Entry], group: dict[str, Any], scale: Tensor) -> None:
    """`group` is as in Transformer Engine's FusedAdam. The gradients count `scale` times."""
    betas, alike = group["betas"], defaultdict(list)
    seen = [1 - beta ** int(group["step"]) if group["bias_correction"] else 1 for beta in betas]
    numbers = (group["lr"], group["weight_decay"], group["eps"], *(1 - beta for beta in betas), *seen)
    for entry in entries:
        row = (entry.weight.numel(), *(each.data_ptr() for each in entry if each is not None))
        aligned = not (row[0] % 16 or any(address % 64 for address in row[1:]))
        alike[16 if aligned else 1, None if entry.copy is None else entry.copy.dtype].append((entry, row))
    for (unit, _), members in alike.items():
        first, rows = members[0][0], tuple(row for _, row in members)
        sizes = tuple(each.element_size() for each in first if each is not None)
        owners, table = _table(rows, sizes, unit, first.weight.device)
        _update[(len(owners),)](*first, owners, table, scale, *map(float, numbers), unit, _BLOCK, num_warps=8)


@lru_cache(maxsize=64)
def _table(rows: Any, sizes: tuple[int, ...], unit: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each block's entry. Then each entry's first block and, in units, its size and its offsets from the first's."""
    counts, addresses = np.split(np.array(rows), [1], axis=1)
    blocks, table = -(-counts[:, 0] // _BLOCK), np.zeros((len(rows), 8), np.int64)
    table[:, 0], table[:, 1] = blocks.cumsum() - blocks, counts[:, 0] // unit
    table[:, 2 : 2 + len(sizes)] = (addresses - addresses[0]) // sizes // unit
    owners = np.arange(len(rows), dtype=np.int32).repeat(blocks)
    return torch.from_numpy(owners).to(device), torch.from_numpy(table).to(device)


@triton.jit
def _update(
    weights: tl.tensor, grads: tl.tensor, means: tl.tensor, squares: tl.tensor, copies: tl.tensor, owners: tl.tensor,
    table: tl.tensor, scale: tl.tensor, rate: tl.tensor, decay: tl.tensor, eps: tl.tensor, new1: tl.tensor,
    new2: tl.tensor, seen1: tl.tensor, seen2: tl.tensor, UNIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    entry = table + tl.load(owners + tl.program_id(0)) * 8
    at = (tl.program_id(0) - tl.load(entry)) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(entry + 1) * UNIT
    weights, grads = weights + tl.load(entry + 2) * UNIT, grads + tl.load(entry + 3) * UNIT
    means, squares = means + tl.load(entry + 4) * UNIT, squares + tl.load(entry + 5) * UNIT
    weight, grad = tl.load(weights + at, inside, other=0), tl.load(grads + at, inside, other=0) * tl.load(scale)
    mean, square = tl.load(means + at, inside, other=0), tl.load(squares + at, inside, other=0)
    mean += new1 * (grad - mean)
    square += new2 * (grad * grad - square)
    weight -= rate * (mean / seen1 / (tl.sqrt(square / seen2) + eps) + decay * weight)
    tl.store(weights + at, weight, inside)
    tl.store(means + at, mean, inside)
    tl.store(squares + at, square, inside)
    if copies is not None:
        tl.store(copies + tl.load(entry + 6) * UNIT + at, weight, inside)
