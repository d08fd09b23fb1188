"""The speedup `merged_rows`: several of a step's packed rows go through the model as one.

Core's schedule still runs a micro-batch for each row. Most only take their row from the loader and report no tokens;
the last of each group runs them all. The loss is a sum over tokens, so each token keeps its weight.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_hooks import Chunk, MegaplugError
from megaplug_fast import upstream
from megaplug_fast.speedups.merged_rows import rows_at_once
from megaplug_fast.step.host_batch import ROW_LENGTHS


def install(chunk: Chunk) -> None:
    """Core's router would take one auxiliary loss over all the rows."""
    upstream.check()
    for layer in upstream.hybrid_layers(chunk, "mlp", "MoELayer"):
        from megaplug_fast.layers.router import FusedRouter

        layer.mlp.router.forward = FusedRouter(layer.mlp.router).as_core


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    waiting: list[dict[str, Any]] = []
    taken = 0
    # What each micro-batch without tokens reports. Bridge reads it after the last, and wants the same names in all.
    zeros: dict[str, Tensor] = {}

    def merging(state: Any, batches: Any, model: Any, *rest: Any) -> Any:
        nonlocal taken
        if not model.training:
            return step(state, batches, model, *rest)
        count = upstream.micro_batches()
        waiting.append(next(batches))
        taken = (taken + 1) % count
        if taken and len(waiting) < rows_at_once(state.cfg, count):
            return torch.zeros((), device="cuda"), partial(_no_loss, zeros)
        batch = merge(waiting)
        waiting.clear()
        output, loss = step(state, iter([batch]), model, *rest)
        loss = partial(loss)  # the result stays a partial, whose first argument is the mask
        return output, partial(_noting_names(loss.func, zeros), *loss.args, **loss.keywords)

    return merging


def _no_loss(zeros: dict[str, Tensor], zero: Tensor, **checks: bool) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    return zero, zero.int(), zeros


def _noting_names(loss: Callable[..., Any], zeros: dict[str, Tensor]) -> Callable[..., Any]:
    def noting(*arguments: Any, **options: Any) -> Any:
        result = loss(*arguments, **options)
        zeros.update({name: torch.zeros_like(value) for name, value in result[-1].items() if name not in zeros})
        return result

    return noting


def merge(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One packed row with the samples of them all. What a row's offsets leave out at its end becomes padding."""
    if "cu_seqlens_q" not in rows[0]:
        raise MegaplugError("merged_rows needs batches with cu_seqlens_q. Add speedups=-merged_rows.")
    merged = rows[0] | {ROW_LENGTHS: [row["tokens"].size(1) for row in rows]}
    for key, value in rows[0].items():
        if isinstance(value, Tensor) and value.shape == rows[0]["tokens"].shape and "seqlen" not in key:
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
