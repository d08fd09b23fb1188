"""The speedup `host_batch`: nothing in a micro-batch makes the host wait for the device."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.context import Layout, MicroBatch

ROW_LENGTHS = "merged_row_lengths"
"""The key under which a batch lists the rows that it was merged from."""


def install(chunk: Chunk) -> None:
    upstream.check()


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    def without_waiting(state: Any, batches: Any, model: Any, *rest: Any) -> Any:
        seen: list[dict[str, Any]] = []
        packing = partial(_packing, seen, upstream.unwrap(model).pg_collection.cp)
        with upstream.watching(seen.append), upstream.packing_by(packing):
            output, loss = step(state, batches, model, *rest)
        # A loss that is not finite makes the gradients so, and that check comes before the weights change.
        if state.cfg.ddp.check_for_nan_in_grad and state.cfg.rerun_state_machine.rerun_mode == "disabled":
            loss = partial(loss, check_for_nan_in_loss=False)
        return output, loss

    return without_waiting


def _packing(seen: list[dict[str, Any]], group: Any, stock: Callable[..., Any], metadata: dict[str, Any]) -> Any:
    """Given the token count, Core numbers the samples on the device and waits for the result."""
    batch = seen[-1]
    offsets = batch.get("cu_seqlens_q_padded", batch.get("cu_seqlens_q"))
    if offsets is None:
        return stock(metadata)
    packing, length = stock({**metadata, "total_tokens": None}), batch["tokens"].size(1)
    lengths = batch.get(ROW_LENGTHS, [length])
    layout = Layout(offsets, length, 1, lengths, list(_blanks(batch, lengths)))
    (known := MicroBatch(layout, group, packing.cu_seqlens_q.device)).attach(packing)
    if metadata.get("total_tokens") is not None:
        packing.total_tokens, packing.seq_idx = length, known.row.samples[None]
    return packing


def _blanks(batch: dict[str, Any], lengths: list[int]) -> Iterator[range]:
    """The padding at the end of each row."""
    if (padding := batch.get("padding_mask")) is not None:
        real = ~padding.cpu().numpy().ravel()
        for end, length in zip(accumulate(lengths), lengths, strict=True):
            yield range(end - length + len(np.trim_zeros(real[end - length : end], "b")), end)
