"""Pick the reader for each input by its content."""

import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from core_hooks import MegaplugError
from megaplug_parquet_blend.paths import expand
from megaplug_parquet_blend.raw import tables
from megaplug_parquet_blend.raw.csv_records import read_csv
from megaplug_parquet_blend.raw.json_records import read_json
from megaplug_parquet_blend.raw.record import Record
from megaplug_parquet_blend.raw.text import COMPRESSED, READ_ERRORS, encoding_of, read_head, undecodable_line, unpacked

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow")
_JSON_START = re.compile(r'[\[\s]*\{\s*"')
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)
_NOT_DATA = ("state.json", "dataset_info.json", "dataset_infos.json")


def data_suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED else suffix


def is_data(path: Path) -> bool:
    return data_suffix(path) in _SUFFIXES and path.name not in _NOT_DATA


def has_splits(spec: str | Path) -> bool:
    return str(spec).startswith(tables.HUB) or (Path(spec).expanduser() / "dataset_dict.json").exists()


def mixed_splits(files: Sequence[Path | str]) -> list[str]:
    """A note if files named as test or validation data stand among others, as in a dataset's repository."""
    held = [file for file in files if isinstance(file, Path) and _HELD_OUT.search(file.name)]
    if not 0 < len(held) < len(files):
        return []
    return [f"{held[0]} is named like a test or validation split, and was packed with the other files."]


def raw_files(spec: str | Path, split: str = "train") -> list[Path]:
    if has_splits(spec):
        spec = Path(spec) / split
    files = expand(spec, is_data, "JSON, CSV, Parquet or Arrow files")
    for file in files:
        if not file.is_file():
            raise MegaplugError(f"{file} is not a regular file. Save the data to a file first.")
    return files


@dataclass
class Reader:
    columns: Mapping[str, str]
    encoding: str | None = None
    subset: str | None = None
    split: str = "train"
    notes: list[str] = field(default_factory=list)

    def records(self, inputs: Sequence[Path | str], advance: Callable[[int], object]) -> Iterator[Record]:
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
        head = read_head(path)
        if head.startswith(b"version https://git-lfs"):
            raise MegaplugError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if head.startswith(b"PAR1"):
            yield from tables.read_parquet(path)
            return
        if head.startswith(b"\xff\xff\xff\xff"):
            yield from tables.read_arrow(path)
            return
        encoding = self.encoding or encoding_of(head)
        if not self.encoding and not encoding.startswith("utf"):
            self.notes.append(f"{path} is not UTF-8, and was read as {encoding}. If that is wrong, pass --encoding.")
        start = head[:4096].decode(encoding, "ignore").lstrip("\ufeff\x1e \t\r\n")
        is_json = data_suffix(path) in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(start))
        try:
            with unpacked(path) as (content, file), io.TextIOWrapper(content, encoding) as text:
                for record in read_json(text, str(path)) if is_json else read_csv(text, str(path), self.columns):
                    yield record, file.tell() / size
        except UnicodeError as error:
            raise MegaplugError(
                f"{path}, line {undecodable_line(path, encoding)}: the bytes are not {encoding}. "
                "Save the file as UTF-8, or name its encoding with --encoding."
            ) from error
