"""The merge stage of `merged_rows`: several of a step's packed rows go through the model as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from core_hooks import Chunk, MegaplugError
from megaplug_fast import upstream


def install(chunk: Chunk) -> None:
    """Replace Core's routers, which would take one auxiliary loss over all the merged rows."""
    upstream.check()
    for router in upstream.routers(chunk):
        from megaplug_fast.branches.router import FusedRouter

        upstream.ROUTER_FORWARD.replace(FusedRouter(router).megatron_forward, on=router)


def merge(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return one packed row with the samples of them all. Tokens after a row's last boundary become padding."""
    first = rows[0]
    if "cu_seqlens_q" not in first:
        raise MegaplugError("merged_rows needs batches with cu_seqlens_q. Add speedups=-merged_rows.")

    merged = dict(first)
    for name, column in first.items():
        is_per_token = isinstance(column, Tensor) and column.shape == first["tokens"].shape and "seqlen" not in name
        if is_per_token:
            joined = torch.cat([row[name] for row in rows], dim=1)
            merged[name] = joined.pin_memory() if column.is_pinned() else joined

    by_row = [_sample_lengths(row) for row in rows]
    padded_lengths = torch.cat([padded for padded, _ in by_row])
    lengths = torch.cat([unpadded for _, unpadded in by_row])
    merged["cu_seqlens_q"] = merged["cu_seqlens_kv"] = _cu_seqlens(lengths)
    if merged.get("cu_seqlens_q_padded") is not None:
        merged["cu_seqlens_q_padded"] = merged["cu_seqlens_kv_padded"] = _cu_seqlens(padded_lengths)
    merged["max_seqlen_q"] = merged["max_seqlen_kv"] = padded_lengths.max().view(1, 1)
    merged["pad_between_seqs"] = not torch.equal(padded_lengths, lengths)
    return merged


def _sample_lengths(row: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the lengths of the row's samples with their padding, and without it. Empty samples are left out."""
    row_end = row["cu_seqlens_q"].new_tensor([row["tokens"].size(1)])
    cu_seqlens = row["cu_seqlens_q"].flatten()
    if row.get("cu_seqlens_q_padded") is None:
        padded_lengths = lengths = cu_seqlens.diff(append=row_end)
    else:
        padded_lengths = row["cu_seqlens_q_padded"].flatten().diff(append=row_end)
        lengths = cu_seqlens.diff(append=cu_seqlens[-1:])
    has_tokens = padded_lengths > 0
    return padded_lengths[has_tokens], lengths[has_tokens]


def _cu_seqlens(lengths: Tensor) -> Tensor:
    """Return the boundaries as [1, samples + 1]."""
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))[None]
