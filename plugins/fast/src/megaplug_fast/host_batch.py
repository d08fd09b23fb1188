"""The speedup `host_batch`: nothing in a micro-batch makes the host wait for the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from megaplug_fast import upstream
from megaplug_fast.rows import Row, watched


def install(chunk: Any) -> None:
    upstream.check()


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    def without_waiting(state: Any, batches: Any, model: Any, *rest: Any) -> Any:
        seen: list[dict[str, Any]] = []
        with upstream.packing_by(partial(_packing, seen)):
            output, loss = step(state, watched(batches, seen.append), model, *rest)
        # A loss that is not finite makes the gradients so, and that check comes before the weights change.
        if state.cfg.ddp.check_for_nan_in_grad and state.cfg.rerun_state_machine.rerun_mode == "disabled":
            loss = partial(loss, check_for_nan_in_loss=False)
        return output, loss

    return without_waiting


def _packing(seen: list[dict[str, Any]], stock: Callable[..., Any], metadata: dict[str, Any]) -> Any:
    """Given the token count, Core numbers the samples on the device and waits for the result."""
    batch = seen[-1]
    offsets = batch.get("cu_seqlens_q_padded", batch.get("cu_seqlens_q"))
    if offsets is None:
        return stock(metadata)
    packing = stock({**metadata, "total_tokens": None})
    padding = batch.get("padding_mask")
    filled = None if padding is None else len(np.trim_zeros(~padding.cpu().numpy().ravel(), "b"))
    packing.row = Row(offsets, batch["tokens"].size(1), packing.cu_seqlens_q.device, filled)
    if metadata.get("total_tokens") is not None:
        packing.total_tokens, packing.seq_idx = metadata["total_tokens"], packing.row.samples[None]
    return packing
