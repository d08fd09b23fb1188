"""Turn a router's logits into each token's experts and probabilities, with the statistics that load balancing needs."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug_fast.kernels.triton.sizes import cdiv, next_power_of_2


class Scoring(NamedTuple):
    top_k: int
    sigmoid: bool
    """The scores are sigmoids of the logits if this is true, and their softmax otherwise."""
    normalized: bool
    """Whether a token's top-k scores are divided by their sum."""
    scale: float
    """The probabilities are finally multiplied by this."""
    groups: int = 1
    """The experts form this many equal groups. More than one needs `sigmoid`."""
    top_groups: int = 1
    """A token's experts all lie in this many groups."""


class LoadTracking(NamedTuple):
    """The statistics to collect for load balancing. They leave out padding."""

    padding: Tensor | None
    """A mask of [tokens], which is true for padding."""
    expert_loads: Tensor | None = None
    """Each expert's number of tokens is added to this, [experts]. Megatron updates the expert bias from it."""
    sequence_ids: Tensor | None = None
    """Each token's sequence, [tokens]. With it, the auxiliary loss's statistics are collected for each sequence."""
    num_sequences: int = 0


def select_experts(logits: Tensor, bias: Tensor | None, scoring: Scoring, tracking: LoadTracking) -> tuple[Tensor, ...]:
    """Route tokens by their `logits`, [tokens, experts], and return five tensors.

    1. The chosen experts, [tokens, top-k].
    2. Their probabilities, [tokens, top-k].
    3. Each expert's number of tokens, padding included, [experts].
    4. The number of tokens that each expert would get without `bias` and groups, [sequences, experts].
    5. The sums of the scores, with each token's normalized to 1, [sequences, experts].
    """
    tokens, num_experts = logits.shape
    sizes = _sizes(logits, scoring)
    padding, expert_loads, sequence_ids, num_sequences = tracking
    experts = logits.new_empty(tokens, scoring.top_k, dtype=torch.int16)
    probs = logits.new_empty(experts.shape)
    # The last three results share one buffer, so that one launch zeroes them all.
    totals = logits.new_zeros(1 + 2 * num_sequences, num_experts)
    tensors = (logits, bias, padding, expert_loads, sequence_ids, experts, probs, totals)
    groups = {"GROUPS": scoring.groups, "TOP_GROUPS": scoring.top_groups}
    _select[(cdiv(tokens, sizes["ROWS"]),)](*tensors, tokens, num_sequences, scoring.scale, **sizes, **groups)
    return experts, probs, totals[0], *totals[1:].tensor_split(2)


def select_experts_backward(
    logits: Tensor, experts: Tensor, scoring: Scoring, tracking: LoadTracking, grad_probs: Tensor,
    grad_score_sums: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Return the logits' gradient in `dtype`."""
    grad_logits = torch.empty_like(logits, dtype=dtype)
    sizes = _sizes(logits, scoring)
    tensors = (logits, experts, tracking.padding, tracking.sequence_ids, grad_probs, grad_score_sums, grad_logits)
    _select_backward[(cdiv(len(logits), sizes["ROWS"]),)](*tensors, len(logits), scoring.scale, **sizes)
    return grad_logits


def _sizes(logits: Tensor, scoring: Scoring) -> dict[str, Any]:
    block = next_power_of_2(logits.size(1))
    return {
        "EXPERTS": logits.size(1),
        "BLOCK": block,
        "ROWS": max(1, min(64, 4096 // block)),
        "TOP_K": scoring.top_k,
        "SIGMOID": scoring.sigmoid,
        "NORMALIZED": scoring.normalized,
        "num_warps": 8,
    }


@triton.jit
def _scores(logits: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    if SIGMOID:
        return tl.sigmoid(logits)
    else:
        exponentials = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        return exponentials / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _top_k_ranks(values: tl.tensor, columns: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> tl.tensor:
    """Return each value's rank in its row, at most TOP_K. Even a row of NaN gets TOP_K different experts."""
    values = tl.where(columns < EXPERTS, tl.where(values > -1e38, values, -1e38), float("-inf"))
    ranks = tl.full(values.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = columns == tl.argmax(values, 1, keep_dims=True)
        ranks = tl.where(best, rank, ranks)
        values = tl.where(best, float("-inf"), values)
    return ranks


@triton.jit
def _keep_top_groups(
    values: tl.tensor, columns: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Give the lowest value to all but the best groups. A group is rated by the sum of its few largest values."""
    GROUP_SIZE: tl.constexpr = EXPERTS // GROUPS
    RATED: tl.constexpr = TOP_K // TOP_GROUPS
    group_ids = columns // GROUP_SIZE
    # Every expert holds the rating of its group.
    ratings = tl.full(values.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        ranks = _top_k_ranks(tl.where(group_ids == group, values, -1e38), columns, EXPERTS, RATED)
        ratings = tl.where(group_ids == group, tl.sum(tl.where(ranks < RATED, values, 0), 1, keep_dims=True), ratings)
    kept = tl.full(values.shape, -1e38, tl.float32)
    for _ in range(TOP_GROUPS):
        is_best = group_ids == tl.argmax(ratings, 1, keep_dims=True) // GROUP_SIZE
        kept = tl.where(is_best, values, kept)
        ratings = tl.where(is_best, float("-inf"), ratings)
    return kept


@triton.jit(do_not_specialize=["tokens", "num_sequences"], do_not_specialize_on_alignment=["padding", "sequence_ids"])
def _select(
    logits: tl.tensor, bias: tl.tensor, padding: tl.tensor, expert_loads: tl.tensor, sequence_ids: tl.tensor,
    experts: tl.tensor, probs: tl.tensor, totals: tl.tensor, tokens: tl.tensor, num_sequences: tl.tensor,
    scale: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZED: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    ids = tl.arange(0, BLOCK)
    columns = ids[None, :]
    valid = rows < tokens
    x = tl.load(logits + rows.to(tl.int64) * EXPERTS + columns, valid & (columns < EXPERTS), other=-1e30)
    scores = _scores(x, SIGMOID)
    # Logits are in the order of their scores, and still differ where a sigmoid has saturated.
    values = x if GROUPS == 1 else scores
    if bias is not None:
        values = scores + tl.load(bias + columns, columns < EXPERTS, other=0)
    if GROUPS > 1:
        values = _keep_top_groups(values, columns, EXPERTS, TOP_K, GROUPS, TOP_GROUPS)
    ranks = _top_k_ranks(values, columns, EXPERTS, TOP_K)
    chosen = (ranks < TOP_K) & valid
    top_scores = tl.where(chosen, scores, 0)
    if NORMALIZED:
        top_scores /= tl.sum(top_scores, 1, keep_dims=True) + 1e-20
    tl.store(experts + rows * TOP_K + ranks, columns + tl.zeros_like(ranks), chosen)
    tl.store(probs + rows * TOP_K + ranks, top_scores * scale, chosen)
    # Counts are exact in any order of the atomics. The sums of scores are not, but only the logged loss depends on
    # them.
    tl.atomic_add(totals + ids, tl.sum(chosen.to(tl.float32), 0), ids < EXPERTS, sem="relaxed")
    if padding is not None:
        valid &= tl.load(padding + rows, valid, other=1) == 0
    if expert_loads is not None:
        tl.atomic_add(expert_loads + ids, tl.sum((chosen & valid).to(tl.int32), 0), ids < EXPERTS, sem="relaxed")
    if sequence_ids is not None:
        if bias is not None or GROUPS > 1:
            chosen = _top_k_ranks(x, columns, EXPERTS, TOP_K) < TOP_K
        if SIGMOID:
            scores /= tl.sum(scores, 1, keep_dims=True) + 1e-20
        sequence = tl.load(sequence_ids + rows, rows < tokens, other=0)
        for sequence_id in range(
            tl.min(tl.where(valid, sequence, num_sequences)), tl.max(tl.where(valid, sequence, -1)) + 1
        ):
            in_sequence = valid & (sequence == sequence_id)
            counts = totals + (1 + sequence_id) * EXPERTS + ids
            tl.atomic_add(counts, tl.sum((chosen & in_sequence).to(tl.float32), 0), ids < EXPERTS, sem="relaxed")
            tl.atomic_add(
                counts + num_sequences * EXPERTS,
                tl.sum(tl.where(in_sequence, scores, 0), 0),
                ids < EXPERTS,
                sem="relaxed",
            )


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["padding", "sequence_ids"])
def _select_backward(
    logits: tl.tensor, experts: tl.tensor, padding: tl.tensor, sequence_ids: tl.tensor, grad_probs: tl.tensor,
    grad_score_sums: tl.tensor, grad_logits: tl.tensor, tokens: tl.tensor, scale: tl.tensor, EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZED: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = rows.to(tl.int64) * EXPERTS + columns
    valid = rows < tokens
    scores = _scores(tl.load(logits + offsets, valid & (columns < EXPERTS), other=-1e30), SIGMOID)
    grad = tl.zeros_like(scores)
    top_scores = tl.zeros_like(scores)
    for rank in tl.static_range(TOP_K):
        is_chosen = columns == tl.load(experts + rows * TOP_K + rank, valid, other=0)
        grad = tl.where(is_chosen, tl.load(grad_probs + rows * TOP_K + rank, valid, other=0) * scale, grad)
        top_scores = tl.where(is_chosen, scores, top_scores)
    if NORMALIZED:
        total = tl.sum(top_scores, 1, keep_dims=True) + 1e-20
        grad = tl.where(top_scores > 0, (grad - tl.sum(grad * top_scores, 1, keep_dims=True) / total) / total, 0)
    if grad_score_sums is not None:
        counted = valid
        if padding is not None:
            counted &= tl.load(padding + rows, valid, other=1) == 0
        sequence = tl.load(sequence_ids + rows, valid, other=0)
        grad_aux = tl.load(grad_score_sums + sequence * EXPERTS + columns, counted & (columns < EXPERTS), other=0)
        if SIGMOID:
            total = tl.sum(scores, 1, keep_dims=True) + 1e-20
            grad_aux = (grad_aux - tl.sum(grad_aux * scores, 1, keep_dims=True) / total) / total
        grad += grad_aux
    if SIGMOID:
        grad *= scores * (1 - scores)
    else:
        grad = scores * (grad - tl.sum(grad * scores, 1, keep_dims=True))
    tl.store(grad_logits + offsets, grad, valid & (columns < EXPERTS))
