"""Name the cells of a table by its header, in a CSV file or a sheet."""

from collections.abc import Sequence
from typing import Any

from core_hooks import MegaplugError
from megaplug_parquet_blend.raw.record import plain_name

HEADER_WITHIN = 20


def column_names(row: Sequence[Any]) -> list[str]:
    return ["" if cell is None else plain_name(str(cell).strip().strip('"')) for cell in row]


def check_header(header: list[str], where: str) -> None:
    seen = set()
    for column in filter(None, header):
        if column in seen:
            raise MegaplugError(f"{where}: two columns are called {column!r}. Rename one.")
        seen.add(column)


def named_cells(header: list[str], row: Sequence[Any]) -> dict[str, Any]:
    """A cell without a name gets its column's number, so that it can be reported."""
    names = [*header, *[""] * (len(row) - len(header))]
    return {name or f"column_{number}": cell for number, (name, cell) in enumerate(zip(names, row, strict=False), 1)}
