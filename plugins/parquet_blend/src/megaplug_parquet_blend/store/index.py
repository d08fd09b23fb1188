"""Decode a source's shards once into flat arrays, from which any row is one slice.

Parquet can only be decoded a row group at a time, and Bridge puts 500 rows in each.

tokens     uint32, every stored token with its mask entry in the top bit
sequences  int64 [sequences + 1, 3], running totals of stored, real and supervised tokens
rows       int64 [rows + 1], a running total of sequences
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from core_hooks import MegaplugError
from megaplug_parquet_blend.kinds import CONVERSATIONS
from megaplug_parquet_blend.progress import progress_bar
from megaplug_parquet_blend.store.format import GROUPED_STARTS, ID, LEARNED, Header
from megaplug_parquet_blend.store.shard import Rows, open_shard, read_rows

STORED, REAL, SUPERVISED = range(3)


def build_index(files: Sequence[Path], name: str, folder: Path) -> dict[str, Any]:
    hashes = [xxhash.xxh3_64() for _ in Rows._fields]
    totals, sequences, rows = np.zeros((1, 3), np.int64), 0, 0
    largest = (-1, 0)
    headers: dict[Header | None, int] = {}
    shard_ends: list[int] = []
    with ExitStack() as stack:
        out = {part: stack.enter_context((folder / part).open("wb")) for part in ("tokens", "sequences", "rows")}
        out["sequences"].write(totals.tobytes())
        out["rows"].write(np.int64(0).tobytes())
        sizes = [file.stat().st_size for file in files]
        bar = stack.enter_context(progress_bar(f"Indexing {name}", sum(sizes), delay=2))
        for number, path in enumerate(files):
            with open_shard(path) as file:
                header = Header.read(file.metadata.metadata, path)
                headers.setdefault(header, number)
                _check_kind(header, next(iter(headers)), GROUPED_STARTS in file.schema_arrow.names, path, files[0])
                for batch in read_rows(file, path):
                    if header and header.members:
                        _check_groups(batch, header, path, rows - (shard_ends[-1] if shard_ends else 0))
                    for state, array in zip(hashes, batch, strict=True):
                        state.update(array.tobytes())
                    ids = batch.tokens & ID
                    if (top := int(ids.max())) > largest[0]:
                        sequence = np.searchsorted(batch.lengths.cumsum(), ids.argmax(), "right")
                        largest = (top, rows + int(np.searchsorted(batch.counts.cumsum(), sequence, "right")))
                    totals = totals[-1] + _token_counts(batch, header).cumsum(axis=0)
                    out["tokens"].write(batch.tokens.tobytes())
                    out["sequences"].write(totals.tobytes())
                    out["rows"].write((sequences + batch.counts.cumsum()).tobytes())
                    sequences, rows = sequences + len(batch.lengths), rows + len(batch.counts)
                    bar.update(sizes[number] * len(batch.counts) // file.metadata.num_rows)
            shard_ends.append(rows)
    return {
        "digest": xxhash.xxh3_64_hexdigest(b"".join(state.digest() for state in hashes)),
        "largest_id": largest,
        "shard_ends": shard_ends,
        "headers": [(number, header.stored()) for header, number in headers.items() if header],
    }


def _check_kind(header: Header | None, first: Header | None, is_grouped: bool, path: Path, first_path: Path) -> None:
    if is_grouped != bool(header and header.members):
        raise MegaplugError(f"{path} was rewritten, and its header no longer says what it holds. Pack the data again.")
    kinds = [each.kind if each else CONVERSATIONS for each in (header, first)]
    if kinds[0] != kinds[1]:
        raise MegaplugError(
            f"{path} holds {kinds[0]}, and {first_path} holds {kinds[1]}. Keep each kind in a source of its own."
        )


def _check_groups(batch: Rows, header: Header, path: Path, done: int) -> None:
    has_target = np.logical_or.reduceat(batch.tokens >= LEARNED, batch.lengths.cumsum() - batch.lengths)
    is_whole = np.logical_and.reduceat(has_target, batch.counts.cumsum() - batch.counts)
    if not (is_whole := is_whole & (batch.counts % len(header.members) == 0)).all():
        raise MegaplugError(
            f"{path}, row {done + is_whole.argmin() + 1}: its samples are not whole {header.kind}, each with "
            "something to learn. Pack the data again."
        )


def _token_counts(batch: Rows, header: Header | None) -> np.ndarray:
    starts, real = batch.lengths.cumsum() - batch.lengths, batch.lengths - 1
    if header and header.pad_multiple > 1:
        # The conversation ends at its last token that is learned, or is not the pad token.
        places = np.arange(len(batch.tokens))
        reach = np.where(batch.tokens == header.pad_id, 0, places + (batch.tokens >= LEARNED))
        real = np.clip(np.maximum.reduceat(reach, starts) - starts, 1, real)
    supervised = np.add.reduceat(batch.tokens >= LEARNED, starts, dtype=np.int64)
    return np.stack([batch.lengths, real, supervised], axis=1)
