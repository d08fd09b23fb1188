"""The speedup `merged_rows`: several of a step's packed rows go through the model as one.

Core's schedule still runs a micro-batch for each row. Most only take their row from the loader and report no tokens;
the last of each group runs them all. The loss is a sum over tokens, so each token keeps its weight.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from core_hooks import MegaplugError
from megaplug_fast import upstream
from megaplug_fast.speedups.merged_rows import rows_at_once
from megaplug_fast.step.host_batch import ROW_LENGTHS

_BY_TOKEN = ("tokens", "labels", "loss_mask", "position_ids", "padding_mask")


def install(chunk: Any) -> None:
    """Core's router would take one auxiliary loss over all the rows."""
    upstream.check()
    for layer in upstream.hybrid_layers(chunk, "mlp", "MoELayer"):
        from megaplug_fast.layers.router import FusedRouter

        layer.mlp.router.forward = FusedRouter(layer.mlp.router).as_core


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    waiting: list[dict[str, Any]] = []
    taken = 0

    def merging(state: Any, batches: Any, model: Any, *rest: Any) -> Any:
        nonlocal taken
        if not model.training:
            return step(state, batches, model, *rest)
        count = upstream.micro_batches()
        waiting.append(next(batches))
        taken = (taken + 1) % count
        if taken and len(waiting) < rows_at_once(state.cfg, count):
            return torch.zeros((), device="cuda"), _no_loss
        batch = merge(waiting)
        waiting.clear()
        return step(state, iter([batch]), model, *rest)

    return merging


def _no_loss(zero: Tensor, **checks: bool) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    return zero, zero.int(), {"lm loss": zero.expand(2)}


def merge(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One packed row with the samples of them all. What a row's offsets leave out at its end becomes padding."""
    if "cu_seqlens_q" not in rows[0]:
        raise MegaplugError("merged_rows needs batches with cu_seqlens_q. Add speedups=-merged_rows.")
    merged = rows[0] | {ROW_LENGTHS: [row["tokens"].size(1) for row in rows]}
    for key in _BY_TOKEN:
        if merged.get(key) is not None:
            whole = torch.cat([row[key] for row in rows], dim=1)
            merged[key] = whole.pin_memory() if rows[0][key].is_pinned() else whole
    slots, lengths = map(torch.cat, zip(*map(_slots_and_lengths, rows), strict=True))
    merged["cu_seqlens_q"] = merged["cu_seqlens_kv"] = _offsets(lengths)
    if merged.get("cu_seqlens_q_padded") is not None:
        merged["cu_seqlens_q_padded"] = merged["cu_seqlens_kv_padded"] = _offsets(slots)
    merged["max_seqlen_q"] = merged["max_seqlen_kv"] = slots.max().view(1, 1)
    return merged | {"pad_between_seqs": not torch.equal(slots, lengths)}


def _slots_and_lengths(row: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Of the row's samples, with and without their padding."""
    real, padded = row["cu_seqlens_q"].flatten(), row.get("cu_seqlens_q_padded")
    slots = (real if padded is None else padded.flatten()).diff(append=real.new_tensor([row["tokens"].size(1)]))
    lengths = slots if padded is None else real.diff(append=real[-1:])
    return slots[slots > 0], lengths[slots > 0]


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))[None]
