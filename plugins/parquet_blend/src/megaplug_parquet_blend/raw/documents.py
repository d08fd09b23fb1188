"""Raw text: a record's `text`, or a whole .txt file, in excerpts that are small enough to tokenize."""

import re
from collections.abc import Callable, Iterator, Mapping
from io import StringIO
from typing import IO, Any

from megaplug_parquet_blend.raw.content import as_text
from megaplug_parquet_blend.raw.record import BadRecord, Excerpt, Record, plain_name
from megaplug_parquet_blend.raw.shapes import MISSING, lookup, other_fields
from megaplug_parquet_blend.raw.usage import Usage

_CHARS = 1 << 16
_CONTEXT = 64
_WORD_END = re.compile(r"[^\W_](?=[\s\u3002\uff0c])")  # With the full stop and the comma of Chinese and Japanese.


def read_document(text: IO[str], name: str) -> Iterator[Record]:
    line = 1
    for excerpt in _excerpts(lambda size: text.read(size).replace("\ufeff", "").removesuffix("\x1a")):
        if "\0" in excerpt.text:
            line += excerpt.text.count("\n", 0, excerpt.text.index("\0"))
            raise BadRecord(f"line {line}: a NUL character shows that this is not text. Remove it, or the file.")
        yield Record(f"{name}, line {line}", excerpt, len(excerpt.text))
        line += excerpt.text.count("\n")


def to_excerpts(record: Any, columns: Mapping[str, str], usage: Usage) -> Iterator[Excerpt]:
    if isinstance(record, Excerpt):
        return iter([record])
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {repr(record)[:40]}, not an object with a text field. Fix or remove it.")
    fields, name = usage.fields(record), plain_name(columns.get("text", "text"))
    if (value := lookup(fields, name)) is MISSING:
        raise BadRecord(
            f"there is no field {name!r}, only {', '.join(fields)[:200] or '(none)'}. "
            "Name the one with the text, as in --column text=NAME."
        )
    usage.leave(other_fields(fields, [name]))
    return _excerpts(StringIO(as_text(value, name, usage), newline="").read)


def _excerpts(read: Callable[[int], str]) -> Iterator[Excerpt]:
    """Each ends where a word does, if one is near, since a token ends there too."""
    before, held = "", read(2 * _CHARS)
    while more := read(_CHARS):
        end = match.end() if (match := _WORD_END.search(held, len(held) - _CHARS)) else len(held)
        yield Excerpt(before, held[:end], is_last=False)
        before, held = held[:end][-_CONTEXT:], held[end:] + more
    yield Excerpt(before, held, is_last=True)
