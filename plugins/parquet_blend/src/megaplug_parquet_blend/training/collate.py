"""Turn stored sequences into the arrays of a batch, in the three forms that Bridge trains on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megaplug_parquet_blend.store.format import round_up

type Item = Mapping[str, Any]

_WIDTH_MULTIPLE = 16  # What Bridge rounds a row up to when it does not pad to the full length.


@dataclass(frozen=True)
class Collator:
    seq_length: int
    pad_id: int
    multiple: int = 1
    pad_to_max_length: bool = True

    def packed(self, items: Sequence[Item]) -> dict[str, Any]:
        """THD rows, as from Bridge's `GPTSFTPackedDataset.collate_fn`."""
        slots = [round_up(np.diff(item["seq_boundaries"]) - 1, self.multiple) for item in items]
        counts = [int(row.sum()) for row in slots]
        batch = self._blank(len(items), max(counts))
        width = batch["tokens"].shape[1]
        logical, physical = [], []
        for row, (item, sizes, count) in enumerate(zip(items, slots, counts, strict=True)):
            lengths = self._fill(batch, row, item, sizes)
            tail = [width - count] if count < width else []
            physical.append([0, *sizes.tolist(), *tail])
            logical.append([0, *lengths.tolist(), *[0] * len(tail)] if self.multiple > 1 else physical[-1])
        segments = max(map(len, physical))
        logical_sizes, physical_sizes = (
            np.array([row + [0] * (segments - len(row)) for row in rows], np.int32) for rows in (logical, physical)
        )
        batch["token_count"] = counts
        batch["pad_between_seqs"] = logical != physical
        batch["cu_seqlens_q"] = batch["cu_seqlens_kv"] = logical_sizes.cumsum(axis=1, dtype=np.int32)
        batch["max_seqlen_q"] = batch["max_seqlen_kv"] = physical_sizes.max(axis=1, keepdims=True)
        if self.multiple > 1:
            batch["cu_seqlens_q_padded"] = batch["cu_seqlens_kv_padded"] = physical_sizes.cumsum(axis=1, dtype=np.int32)
        return batch

    def padded(self, items: Sequence[Item]) -> dict[str, Any]:
        """One conversation a row, padded on the right."""
        counts = [int(item["real_lengths"][0]) for item in items]
        batch = self._blank(len(items), max(counts))
        batch["position_ids"][:] = np.arange(batch["tokens"].shape[1])
        for row, (item, count) in enumerate(zip(items, counts, strict=True)):
            batch["tokens"][row, :count] = item["input_ids"][:count]
            batch["labels"][row, :count] = item["input_ids"][1 : count + 1]
            batch["loss_mask"][row, :count] = item["loss_mask"][:count]
            batch["padding_mask"][row, :count] = False
        return batch | {"token_count": counts}

    def unpacked(self, item: Item, fold_padding: bool = False) -> dict[str, Any]:
        """One conversation as Core's packing scheduler takes it."""
        count = int(item["real_lengths"][0])
        width = round_up(count, self.multiple)

        def extended(values: np.ndarray, fill: int, dtype: type) -> np.ndarray:
            return np.append(values, np.full(width - count, fill)).astype(dtype)

        return {
            "tokens": extended(item["input_ids"][:count], self.pad_id, np.int64),
            "labels": extended(item["input_ids"][1 : count + 1], self.pad_id, np.int64),
            "loss_mask": extended(item["loss_mask"][:count], 0, np.float32),
            "position_ids": np.arange(width, dtype=np.int64),
            "original_seq_len": np.array([width if fold_padding else count], np.int32),
            "padded_seq_len": np.array([width], np.int32),
        }

    def _blank(self, rows: int, longest: int) -> dict[str, Any]:
        width = self.seq_length
        if not self.pad_to_max_length:
            width = min(width, round_up(longest, math.lcm(_WIDTH_MULTIPLE, self.multiple)))
        return {
            "tokens": np.full((rows, width), self.pad_id, np.int64),
            "labels": np.full((rows, width), self.pad_id, np.int64),
            "loss_mask": np.zeros((rows, width), np.int64),
            "position_ids": np.zeros((rows, width), np.int64),
            "padding_mask": np.ones((rows, width), bool),
            "attention_mask": None,
        }

    def _fill(self, batch: dict[str, Any], row: int, item: Item, slots: np.ndarray) -> np.ndarray:
        """Lay a row's sequences into their slots, and return their lengths without padding."""
        ids, mask, bounds = item["input_ids"], item["loss_mask"], item["seq_boundaries"]
        starts, count = slots.cumsum() - slots, int(slots.sum())
        positions = np.arange(count) - starts.repeat(slots)
        stored = positions + bounds[:-1].repeat(slots)
        if count != len(ids) - len(slots):
            # Aligning: a position beyond its sequence reads a pad token, appended for the purpose.
            ids, mask, ends = np.append(ids, self.pad_id), np.append(mask, 0), bounds[1:].repeat(slots)
            stored, following = (np.where(at < ends, at, -1) for at in (stored, stored + 1))
        else:
            following = stored + 1
        tokens, learned = ids[stored], mask[stored]
        lengths = item["real_lengths"]
        if self.multiple > 1:
            # Files do not say where padding starts. Bridge takes it to be the trailing, unlearned pad tokens.
            kept = np.where((tokens != self.pad_id) | (learned != 0), positions + 1, 0)
            lengths = np.maximum.reduceat(kept, starts)
        batch["tokens"][row, :count] = tokens
        batch["labels"][row, :count] = ids[following]
        batch["loss_mask"][row, :count] = learned
        batch["position_ids"][row, :count] = positions
        batch["padding_mask"][row, :count] = positions >= lengths.repeat(slots)
        return lengths
