"""Read one packed Parquet file from end to end, checking every row."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from core_hooks import MegaplugError
from megaplug_parquet_blend.store.format import ID, LEARNED, SCHEMA, starts_column

_BATCH_TOKENS = 1 << 19


class Rows(NamedTuple):
    """Some rows, flat."""

    tokens: np.ndarray
    lengths: np.ndarray
    """The stored tokens of each sequence."""
    counts: np.ndarray
    """The sequences of each row."""


@contextmanager
def open_shard(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
            _check_columns(file.schema_arrow, path)
            yield file
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The system's own error, such as a full disk, is not the file's fault.
            raise
        raise MegaplugError(
            f"{path} is not a readable Parquet file ({str(error).strip()}). Copy it again, or pack it again."
        ) from error


def _columns(schema: pa.Schema) -> list[str]:
    return [*SCHEMA.names[:2], starts_column(schema) or SCHEMA.names[2]]


def _check_columns(schema: pa.Schema, path: Path) -> None:
    if missing := [name for name in _columns(schema) if name not in schema.names]:
        raise MegaplugError(f"{path} is not packed: it has no {', '.join(missing)}. Run `megaplug data pack` on it.")
    for name in _columns(schema):
        kind = schema.field(name).type
        item = getattr(kind, "value_type", pa.null())
        flags = name == "loss_mask" and (pa.types.is_boolean(item) or pa.types.is_floating(item))
        if not (pa.types.is_integer(item) or flags):
            raise MegaplugError(f"{path}: {name} is {kind}, not a list of integers. Pack the data again.")


def read_rows(file: pq.ParquetFile, path: Path) -> Iterator[Rows]:
    metadata = file.metadata
    if not metadata.num_rows:
        return
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    values = sum(max(group.column(n).num_values for n in range(group.num_columns)) for group in groups)
    done, columns = 0, _columns(file.schema_arrow)
    for batch in file.iter_batches(max(1, _BATCH_TOKENS * metadata.num_rows // max(values, 1)), columns=columns):
        yield _checked(batch, path, done)
        done += len(batch)


def _checked(batch: pa.RecordBatch, path: Path, done: int) -> Rows:
    def fail(row: int, cause: str) -> NoReturn:
        raise MegaplugError(f"{path}, row {done + row + 1}: {cause}. Pack the data again.")

    def refuse(bad: np.ndarray, cause: str, sizes: np.ndarray | None = None) -> None:
        """`bad` has an entry for each row or, given the rows' `sizes`, for each of their values."""
        if bad.any():
            first = int(bad.argmax())
            fail(first if sizes is None else int(np.searchsorted(sizes.cumsum(), first, "right")), cause)

    def column(name: str) -> tuple[np.ndarray, np.ndarray]:
        lists = batch.column(name)
        if lists.null_count:
            refuse(lists.is_null().to_numpy(zero_copy_only=False), f"{name} is null")
        values, sizes = lists.flatten(), lists.value_lengths().to_numpy().astype(np.int64)
        if values.null_count:
            refuse(values.is_null().to_numpy(zero_copy_only=False), f"{name} holds a null", sizes)
        refuse(sizes == 0, f"{name} is empty")
        return values.to_numpy(zero_copy_only=False), sizes

    (ids, sizes), (mask, mask_sizes), (starts, counts) = map(column, _columns(batch.schema))
    refuse(sizes != mask_sizes, "input_ids and loss_mask differ in length")
    refuse((ids < 0) | (ids > ID), "a token id is negative or beyond 2**31", sizes)
    refuse((mask != 0) & (mask != 1), "loss_mask holds a value other than 0 and 1", sizes)
    starts, lasts = starts.astype(np.int64), counts.cumsum() - 1
    refuse(starts[lasts - counts + 1] != 0, "seq_start_id does not begin with 0")
    ends = np.roll(starts, -1)
    ends[lasts] = sizes
    lengths = ends - starts
    refuse(lengths <= 0, "seq_start_id does not rise, or points beyond the row", counts)
    refuse(sizes == counts, "no sequence has more than one token")

    tokens = ids.astype(np.uint32) | (mask.astype(np.uint32) * LEARNED)
    tokens[lengths.cumsum() - 1] &= ID  # A sequence's last token has no successor to learn.
    # A sequence of one token has no input, and would become an empty segment, which crashes some kernels.
    if (single := lengths == 1).any():
        counts = counts - np.add.reduceat(single.astype(np.int64), lasts - counts + 1)
        tokens, lengths = tokens[np.repeat(~single, lengths)], lengths[~single]
    return Rows(tokens, lengths, counts)
