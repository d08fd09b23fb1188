"""From a router's logits to each token's experts and their weights, with the tallies that load balancing needs."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, power_of_two


class Scoring(NamedTuple):
    top_k: int
    sigmoid: bool
    """Otherwise the scores are a softmax."""
    normalized: bool
    """Whether a token's weights add up to `scale`."""
    scale: float


class Tallies(NamedTuple):
    """Where to count the tokens that are not padding."""

    padding: Tensor | None
    """[tokens], true for padding."""
    loads: Tensor | None = None
    """[experts]: gains the tokens that each expert was given."""
    sequences: Tensor | None = None
    """[tokens]: each token's sequence, out of `sequence_count`. The auxiliary loss is taken for each."""
    sequence_count: int = 0


def choose(logits: Tensor, bias: Tensor | None, scoring: Scoring, tallies: Tallies) -> tuple[Tensor, ...]:
    """Each token's experts and weights, [tokens, top-k], and each expert's tokens, padding among them.

    Then, as [sequences, experts]: the tokens that each would get without `bias`, and the sums of their shares of score.
    """
    (tokens, width), sizes = logits.shape, _sizes(logits, scoring)
    experts = logits.new_empty(tokens, scoring.top_k, dtype=torch.int16)
    weights, totals = logits.new_empty(experts.shape), logits.new_zeros(1 + 2 * tallies.sequence_count, width)
    tensors = (logits, bias, *tallies[:3], experts, weights, totals)
    _choose[(cdiv(tokens, sizes["ROWS"]),)](*tensors, tokens, tallies.sequence_count, scoring.scale, **sizes)
    return experts, weights, totals[0], *totals[1:].tensor_split(2)


def choose_backward(
    logits: Tensor, experts: Tensor, scoring: Scoring, tallies: Tallies, grad: Tensor, grad_sums: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The logits' gradient, in `dtype`, from those of the weights and of the sums."""
    output, sizes = torch.empty_like(logits, dtype=dtype), _sizes(logits, scoring)
    tensors = (logits, experts, tallies.padding, tallies.sequences, grad, grad_sums, output)
    _choose_backward[(cdiv(len(logits), sizes["ROWS"]),)](*tensors, len(logits), scoring.scale, **sizes)
    return output


def _sizes(logits: Tensor, scoring: Scoring) -> dict[str, Any]:
    block = power_of_two(logits.size(1))
    sizes = {"EXPERTS": logits.size(1), "BLOCK": block, "ROWS": max(1, min(64, 4096 // block)), "num_warps": 8}
    return sizes | {"TOP_K": scoring.top_k, "SIGMOID": scoring.sigmoid, "NORMALIZED": scoring.normalized}


@triton.jit
def _scores(logits: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    if SIGMOID:
        return tl.sigmoid(logits)
    else:
        exponentials = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        return exponentials / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _ranks(values: tl.tensor, columns: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> tl.tensor:
    """Each value's rank in its row, or TOP_K beyond that. Even a row of NaN gets TOP_K different experts."""
    values = tl.where(columns < EXPERTS, tl.where(values > -1e38, values, -1e38), float("-inf"))
    ranks = tl.full(values.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = columns == tl.argmax(values, 1, keep_dims=True)
        ranks, values = tl.where(best, rank, ranks), tl.where(best, float("-inf"), values)
    return ranks


@triton.jit(do_not_specialize=["tokens", "count"], do_not_specialize_on_alignment=["padding", "sequences"])
def _choose(
    logits: tl.tensor, bias: tl.tensor, padding: tl.tensor, loads: tl.tensor, sequences: tl.tensor, experts: tl.tensor,
    weights: tl.tensor, totals: tl.tensor, tokens: tl.tensor, count: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> None:  # fmt: skip
    rows, each = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)
    columns, real = each[None, :], rows < tokens
    x = tl.load(logits + rows.to(tl.int64) * EXPERTS + columns, real & (columns < EXPERTS), other=-1e30)
    scores = _scores(x, SIGMOID)
    if bias is None:
        ranks = _ranks(x, columns, EXPERTS, TOP_K)
    else:
        ranks = _ranks(scores + tl.load(bias + columns, columns < EXPERTS, other=0), columns, EXPERTS, TOP_K)
    chosen = (ranks < TOP_K) & real
    shares = tl.where(chosen, scores, 0)
    if NORMALIZED:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    tl.store(experts + rows * TOP_K + ranks, columns + tl.zeros_like(ranks), chosen)
    tl.store(weights + rows * TOP_K + ranks, shares * scale, chosen)
    # Counts are exact in any order. The sums of scores are not, and only the log reads them.
    tl.atomic_add(totals + each, tl.sum(chosen.to(tl.float32), 0), each < EXPERTS, sem="relaxed")
    if padding is not None:
        real &= tl.load(padding + rows, real, other=1) == 0
    if loads is not None:
        tl.atomic_add(loads + each, tl.sum((chosen & real).to(tl.int32), 0), each < EXPERTS, sem="relaxed")
    if sequences is not None:
        if bias is not None:
            chosen = _ranks(x, columns, EXPERTS, TOP_K) < TOP_K
        if SIGMOID:
            scores /= tl.sum(scores, 1, keep_dims=True) + 1e-20
        sequence = tl.load(sequences + rows, rows < tokens, other=0)
        for number in range(tl.min(tl.where(real, sequence, count)), tl.max(tl.where(real, sequence, -1)) + 1):
            mine, at = real & (sequence == number), totals + (1 + number) * EXPERTS + each
            tl.atomic_add(at, tl.sum((chosen & mine).to(tl.float32), 0), each < EXPERTS, sem="relaxed")
            tl.atomic_add(at + count * EXPERTS, tl.sum(tl.where(mine, scores, 0), 0), each < EXPERTS, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["padding", "sequences"])
def _choose_backward(
    logits: tl.tensor, experts: tl.tensor, padding: tl.tensor, sequences: tl.tensor, grad_weights: tl.tensor,
    grad_sums: tl.tensor, grad_logits: tl.tensor, tokens: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZED: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, real = rows.to(tl.int64) * EXPERTS + columns, rows < tokens
    scores = _scores(tl.load(logits + at, real & (columns < EXPERTS), other=-1e30), SIGMOID)
    grad, shares = tl.zeros_like(scores), tl.zeros_like(scores)
    for rank in tl.static_range(TOP_K):
        hit = columns == tl.load(experts + rows * TOP_K + rank, real, other=0)
        grad = tl.where(hit, tl.load(grad_weights + rows * TOP_K + rank, real, other=0) * scale, grad)
        shares = tl.where(hit, scores, shares)
    if NORMALIZED:
        total = tl.sum(shares, 1, keep_dims=True) + 1e-20
        grad = tl.where(shares > 0, (grad - tl.sum(grad * shares, 1, keep_dims=True) / total) / total, 0)
    if grad_sums is not None:
        counted = real
        if padding is not None:
            counted &= tl.load(padding + rows, real, other=1) == 0
        sequence = tl.load(sequences + rows, real, other=0)
        pull = tl.load(grad_sums + sequence * EXPERTS + columns, counted & (columns < EXPERTS), other=0)
        if SIGMOID:
            total = tl.sum(scores, 1, keep_dims=True) + 1e-20
            pull = (pull - tl.sum(pull * scores, 1, keep_dims=True) / total) / total
        grad += pull
    if SIGMOID:
        grad *= scores * (1 - scores)
    else:
        grad = scores * (grad - tl.sum(grad * scores, 1, keep_dims=True))
    tl.store(grad_logits + at, grad, real & (columns < EXPERTS))
