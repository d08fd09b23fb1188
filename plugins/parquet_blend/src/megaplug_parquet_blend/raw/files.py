"""Pick the reader for each input by its content."""

import io
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from core_hooks import MegaplugError
from megaplug_parquet_blend.raw import tables
from megaplug_parquet_blend.raw.csv_records import is_table, read_csv
from megaplug_parquet_blend.raw.documents import read_document
from megaplug_parquet_blend.raw.inputs import data_suffix
from megaplug_parquet_blend.raw.json_records import read_json
from megaplug_parquet_blend.raw.record import BadRecord, Record
from megaplug_parquet_blend.raw.text import READ_ERRORS, encoding_of, read_head, undecodable_line, unpacked
from megaplug_parquet_blend.raw.workbook import is_workbook, read_workbook

_TABLES = {b"PAR1": tables.read_parquet, b"ARROW1": tables.read_feather, b"\xff\xff\xff\xff": tables.read_arrow}
_JSON_START = re.compile(r'[\[\s]*\{\s*"')


@dataclass
class Reader:
    columns: Mapping[str, str]
    encoding: str | None = None
    subset: str | None = None
    split: str = "train"
    notes: list[str] = field(default_factory=list)
    txt_is_text: bool = False
    """Otherwise a .txt file that starts like JSON or a table is read as that."""

    def records(self, inputs: Sequence[Path | str], advance: Callable[[int], object]) -> Generator[Record, None, None]:
        """The records of files and, for a string, of a Hub dataset. `advance` is told of the bytes read."""
        for source in inputs:
            if isinstance(source, str):
                for record in tables.read_hub(source, self.subset, self.split):
                    advance(record.size)
                    yield record
                continue
            size, done, empty = source.stat().st_size, 0, True
            try:
                for record, share in self._file(source, size):
                    if step := int(share * size) - done:
                        advance(step)
                    done, empty = done + step, False
                    yield record
            except READ_ERRORS as error:
                raise MegaplugError(f"Cannot read {source} ({error}). If it is damaged, copy it again.") from error
            if empty:
                self.notes.append(f"{source} holds no records.")

    def _file(self, path: Path, size: int) -> Iterator[tuple[Record, float]]:
        if is_workbook(path):
            yield from ((record, 0.0) for record in read_workbook(path, self.columns, self.notes))
            return
        head = read_head(path)
        if head.startswith((b"\xd0\xcf\x11\xe0", b"FEA1")):
            raise MegaplugError(f"{path} is in an old or encrypted Excel or Feather format. Save it as CSV or Parquet.")
        if head.startswith(b"version https://git-lfs"):
            raise MegaplugError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        for start_of_table, read in _TABLES.items():
            if head.startswith(start_of_table):
                yield from read(path)
                return
        encoding = self.encoding or encoding_of(head)
        if not self.encoding and not encoding.startswith("utf"):
            self.notes.append(f"{path} is not UTF-8, and was read as {encoding}. If that is wrong, pass --encoding.")
        start = head[:4096].decode(encoding, "ignore").lstrip("\ufeff\x1e \t\r\n")
        is_json = data_suffix(path) in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(start))
        try:
            with unpacked(path) as (content, file), io.TextIOWrapper(content, encoding) as text:
                name = str(path)
                if data_suffix(path) == ".txt" and (self.txt_is_text or not (is_json or is_table(start, self.columns))):
                    records = read_document(text, name)
                else:
                    records = read_json(text, name) if is_json else read_csv(text, name, self.columns, self.notes)
                for record in records:
                    yield record, file.tell() / max(size, 1)
        except BadRecord as error:
            raise MegaplugError(f"{path}, {error}") from None
        except UnicodeError as error:
            raise MegaplugError(
                f"{path}, line {undecodable_line(path, encoding)}: the bytes are not {encoding}. "
                "Save the file as UTF-8, or name its encoding with --encoding."
            ) from error
