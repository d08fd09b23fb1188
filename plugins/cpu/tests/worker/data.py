"""Rows that are the same in every parallel layout, packed or plain."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from megatron.bridge.training.config import DatasetProvider
from models import VOCAB

LENGTH = 64
# Each row has an empty segment, and padding between samples. Slots divide by 8, for CP2 with TP2 or for CP4.
LENGTHS, SLOTS = [1, 13, 0, 24, 9], [8, 16, 0, 24, 16]


def row(index, packed):
    tokens = (
        torch.randint(VOCAB, (1,), generator=torch.Generator().manual_seed(index)) + 7 * torch.arange(LENGTH + 1)
    ) % VOCAB
    batch = {"tokens": tokens[:-1], "labels": tokens[1:]}
    if not packed:
        return {**batch, "position_ids": torch.arange(LENGTH), "loss_mask": torch.ones(LENGTH)}
    positions = torch.cat([torch.arange(slot) for slot in SLOTS])
    real = positions < torch.tensor(LENGTHS).repeat_interleave(torch.tensor(SLOTS))
    batch.update(position_ids=positions, loss_mask=real.float(), padding_mask=~real)
    for side in ("q", "kv"):
        batch[f"cu_seqlens_{side}"] = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
        batch[f"cu_seqlens_{side}_padded"] = torch.tensor([0, *accumulate(SLOTS)], dtype=torch.int32)
        batch[f"max_seqlen_{side}"] = torch.tensor(max(SLOTS), dtype=torch.int32)
    return batch


@dataclass(kw_only=True)
class Rows(DatasetProvider):
    seq_length: int = LENGTH
    enable_offline_packing: bool = False
    offline_packing_specs: object = None

    def build_datasets(self, context):
        return [row(index, self.enable_offline_packing) for index in range(64)], None, None
