"""Generated packs, for a rehearsal that names no data."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from core_hooks import Config
from megaplug_parquet_blend.kinds import RecordKind
from megaplug_parquet_blend.store.format import VERSION, Header

_ROWS = 64
_ROOM = 16
"""Slots kept free after each sample, so that any alignment up to this fits."""


def use_sample(cfg: Config, folder: str, vocabulary: int) -> None:
    """Blend two files of short samples, of odd lengths too, whose first part is a prompt."""
    kind, width = cfg.dataset.grouping(), cfg.dataset.seq_length
    vocabulary = min(vocabulary, cfg.model.vocab_size or vocabulary)
    files = [str(Path(folder, f"{kind.name if kind else 'sample'}{seed}.parquet")) for seed in (0, 1)]
    for seed, file in enumerate(files):
        if not Path(file).exists():
            generator = random.Random(seed)
            if kind:
                table = _grouped(generator, kind, width, vocabulary)
            else:
                table = pa.Table.from_pylist([_row(generator, width, vocabulary) for _ in range(_ROWS)])
            pq.write_table(table, file)
    cfg.dataset.packed_train_data_blend = [files, [3, 1]]
    cfg.dataset.cache_dir = str(Path(folder, "cache"))


def _grouped(generator: random.Random, kind: RecordKind, width: int, vocabulary: int) -> pa.Table:
    """The samples of a group share their prompt. The header names no tokenizer, so that any may be used."""
    schema = Header("", "", vocabulary, vocabulary - 1, "", width, 1, VERSION, kind.name, kind.members).schema()
    size, rows = len(kind.members), []
    for _ in range(_ROWS):
        ids: list[int] = []
        mask, starts, free = [], [], width
        while not ids or free >= size * (3 + _ROOM):
            longest = max(3, min(free // size - _ROOM, width // (2 * size)))
            prompt = generator.choices(range(vocabulary - 1), k=generator.randint(1, longest - 2))
            for _ in range(size):
                answer = generator.choices(range(vocabulary - 1), k=generator.randint(2, longest - len(prompt)))
                starts.append(len(ids))
                ids += prompt + answer
                mask += [0] * (len(prompt) - 1) + [1] * len(answer) + [0]
                free -= len(prompt) + len(answer) + _ROOM
        rows.append(dict(zip(schema.names, (ids, mask, starts), strict=True)))
    return pa.Table.from_pylist(rows, schema)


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
