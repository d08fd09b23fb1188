"""A router's auxiliary loss. Each of Core's three is linear in the sums of scores, with factors from counts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import power_of_two


class Balancing(NamedTuple):
    top_k: int
    coefficient: float
    by_sequence: bool
    """Otherwise a micro-batch's sequences pool their counts."""
    per_token: bool
    """Whether the gradient counts once for each token of the micro-batch."""


def balance(
    counts: Tensor, sums: Tensor, own: Tensor, batches: int, running: tuple[Tensor, Tensor] | None, how: Balancing
) -> tuple[Tensor, Tensor]:
    """The loss without its coefficient, summed over `batches` micro-batches, and the gradient of `sums`.

    All three tensors are [batches * sequences, experts]. `own` are the counts of the micro-batch's own tokens, where
    `counts` may span replicas. `running` is the step's counts and passes so far, whose mean then stands for `counts`.
    """
    loss, grad, experts = sums.new_empty(()), torch.empty_like(sums), sums.size(1)
    sizes = (batches, len(sums) // batches, how.coefficient, how.top_k, how.by_sequence, how.per_token)
    _balance[(1,)](counts, sums, own, *running or (None, None), loss, grad, *sizes, experts, power_of_two(experts))
    return loss, grad


@triton.jit(do_not_specialize=["batches", "sequences"], do_not_specialize_on_alignment=["counts", "sums", "own"])
def _balance(
    counts: tl.tensor, sums: tl.tensor, own: tl.tensor, seen: tl.tensor, passes: tl.tensor, loss: tl.tensor,
    grads: tl.tensor, batches: tl.tensor, sequences: tl.tensor, coefficient: tl.tensor, TOP_K: tl.constexpr,
    BY_SEQUENCE: tl.constexpr, PER_TOKEN: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    each = tl.arange(0, BLOCK)
    inside, total, parts = each < EXPERTS, tl.zeros((BLOCK,), tl.float32), sequences if BY_SEQUENCE else 1
    if seen is not None:
        so_far, done = tl.load(seen + each, inside, other=0).to(tl.float32), tl.load(passes).to(tl.float32)
    for batch in range(batches):
        pooled, mine = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for row in range(batch * sequences, (batch + 1) * sequences):
            pooled += tl.load(counts + row * EXPERTS + each, inside, other=0)
            mine += tl.load(own + row * EXPERTS + each, inside, other=0)
        length = tl.maximum(tl.sum(pooled.to(tl.int64)) // (TOP_K * parts), 1).to(tl.float32)
        weight = coefficient * tl.sum(mine) / TOP_K if PER_TOKEN else coefficient
        if seen is not None:
            so_far, done = so_far + pooled, done + 1
            pooled = so_far / done
        for row in range(batch * sequences, (batch + 1) * sequences):
            at = row * EXPERTS + each
            factors = tl.load(counts + at, inside, other=0) if BY_SEQUENCE else pooled
            factors *= EXPERTS / (TOP_K * parts * length * length)
            total += factors * tl.load(sums + at, inside, other=0)
            tl.store(grads + at, factors * weight, inside)
    tl.store(loss, tl.sum(total))
    if seen is not None:
        tl.debug_barrier()
        tl.store(seen + each, so_far, inside)
        tl.store(passes, done)
