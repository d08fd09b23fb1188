"""Generated packs, for a rehearsal that names no data."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from core_hooks import Config

_ROWS = 64
_ROOM = 16
"""Slots kept free after each sample, so that any alignment up to this fits."""


def use_sample(cfg: Config, folder: str, vocabulary: int) -> None:
    """Blend two files of short samples, of odd lengths too, whose first part is a prompt."""
    files = [str(Path(folder, f"sample{seed}.parquet")) for seed in (0, 1)]
    for seed, file in enumerate(files):
        if not Path(file).exists():
            generator = random.Random(seed)
            rows = [_row(generator, cfg.dataset.seq_length, vocabulary) for _ in range(_ROWS)]
            pq.write_table(pa.Table.from_pylist(rows), file)
    cfg.dataset.packed_train_data_blend = [files, [3, 1]]
    cfg.dataset.cache_dir = str(Path(folder, "cache"))


def _row(generator: random.Random, width: int, vocabulary: int) -> dict[str, list[int]]:
    row: dict[str, list[int]] = {"input_ids": [], "loss_mask": [], "seq_start_id": []}
    free = width
    while free >= (length := generator.randint(3, width // 3)) + _ROOM:
        prompt = generator.randint(1, length - 1)
        row["seq_start_id"].append(len(row["input_ids"]))
        row["input_ids"] += [generator.randrange(vocabulary - 1) for _ in range(length)]
        row["loss_mask"] += [0] * (prompt - 1) + [1] * (length - prompt) + [0]
        free -= length + _ROOM
    return row
