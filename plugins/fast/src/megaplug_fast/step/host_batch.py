"""The shard stage of `host_batch`: take the samples' boundaries from the loader's CPU tensors, and not from the GPU."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from megatron.core.packed_seq_params import PackedSeqParams

from core_hooks import Chunk, MicroBatch, Rows
from megaplug_fast import upstream
from megaplug_fast.token_layout import RowShape, TokenLayout


def install(chunk: Chunk) -> None:
    upstream.check()


def shard(batch: MicroBatch, packed_seq_params: PackedSeqParams) -> None:
    rows = batch.rows
    assert rows and rows.cu_seqlens is not None
    shape = RowShape(rows.cu_seqlens, rows.length, merged_lengths=rows.merged_lengths, padding=list(_padding(rows)))
    layout = TokenLayout(shape, batch.chunk.pg_collection.cp, packed_seq_params.cu_seqlens_q.device)
    layout.attach(packed_seq_params)

    if batch.schedule_config.is_hybrid_model:
        packed_seq_params.total_tokens = rows.length
        packed_seq_params.seq_idx = layout.row.sample_ids[None]

    # A loss that is not finite makes the gradients so, and their check ends the run in the same step.
    if batch.config.ddp.check_for_nan_in_grad and batch.config.rerun_state_machine.rerun_mode == "disabled":
        batch.checks_loss_for_nan = False


def _padding(rows: Rows) -> Iterator[range]:
    """Yield the positions of the padding at the end of each of the merged rows."""
    if rows.padding_mask is None:
        return
    is_real = ~rows.padding_mask.cpu().numpy().ravel()
    for end, length in zip(accumulate(rows.merged_lengths), rows.merged_lengths, strict=True):
        start = end - length
        real_length = len(np.trim_zeros(is_real[start:end], "b"))
        yield range(start + real_length, end)
