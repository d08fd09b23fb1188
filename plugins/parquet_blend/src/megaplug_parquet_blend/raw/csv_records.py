"""Stream the rows of a delimited table."""

import csv
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import IO

from core_hooks import MegaplugError
from megaplug_parquet_blend.raw.record import MAX_RECORD_CHARS, TOO_LONG, Record, plain_name
from megaplug_parquet_blend.raw.shapes import NAME_THE_COLUMNS, is_header

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 20


def read_csv(text: IO[str], name: str, columns: Mapping[str, str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = _lines(text, name)
    top = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    above, delimiter, header = _find_header(top, name, columns)
    spaced = f"{delimiter} " in top[above - 1]  # Otherwise a cell's first spaces are its own, as in code.
    reader = csv.reader(chain(top[above:], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    width = max(index for index, column in enumerate(header) if column) + 1
    while True:
        where = f"{name}, line {above + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            cause = TOO_LONG if "limit" in str(error) else f"not valid CSV ({error}). Check its quotes."
            raise MegaplugError(f"{where}: {cause}") from None
        if row is None:
            return
        if not any(cell.strip() for cell in row) or _names(row) == header:
            continue
        if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
            raise MegaplugError(
                f"{where}: {len(row)} cells under {len(header)} columns. "
                f"Give every column a cell, and quote cells that hold {delimiter!r} or a line break."
            )
        yield Record(where, {key: cell for key, cell in zip(header, row, strict=False) if key}, sum(map(len, row)))


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise MegaplugError(f"{name}, line {number}: {TOO_LONG}")
        yield line.lstrip("\ufeff\x1a")


def _names(row: list[str]) -> list[str]:
    return [plain_name(cell.strip().strip('"')) for cell in row]


def _find_header(top: list[str], name: str, columns: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """The first line that names known columns, under whichever delimiter makes it do so."""
    for number, line in enumerate(top, 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            header = _names(next(csv.reader([line], delimiter=delimiter), []))
            if is_header(header, columns):
                if twice := next((column for column in header if column and header.count(column) > 1), None):
                    raise MegaplugError(f"{name}, line {number}: two columns are called {twice!r}. Rename one.")
                return number, delimiter, header
    number, line = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    raise MegaplugError(
        f"{name}, line {number}: {line.strip()[:80]!r} is neither JSON nor a header with known columns. "
        + NAME_THE_COLUMNS
    )
