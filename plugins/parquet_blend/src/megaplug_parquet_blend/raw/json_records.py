"""Stream the records of JSON Lines, of a JSON array, or of indented objects one after another."""

import json
import re
from collections.abc import Iterator
from typing import IO

from core_hooks import MegaplugError
from megaplug_parquet_blend.raw.record import (
    DECODER,
    MAX_NESTING,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LONG,
    BadRecord,
    Record,
    check_nesting,
)

_BLOCK = 1 << 18
_BLANK = re.compile(r"[\s\ufeff\x1a\x1e]*")  # With the marks that joining files leaves between records.


def read_json(text: IO[str], name: str) -> Iterator[Record]:
    stream = _Stream(text, name)
    try:
        while first := stream.peek():
            if first != "[":
                yield stream.record()
                stream.skip(",")
                continue
            items = stream.array()
            if record := next(items, None):
                yield _gathered(record, items) if _is_message(record.value) else record
                yield from items
    except BadRecord as error:
        raise MegaplugError(f"{name}, line {stream.line}: {error}") from None


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 2 and value.keys() in ({"role", "content"}, {"from", "value"})


def _gathered(first: Record, rest: Iterator[Record]) -> Record:
    """An array of messages is one conversation."""
    messages, size = [first.value], first.size
    for record in rest:
        messages.append(record.value)
        if (size := size + record.size) > MAX_RECORD_CHARS:
            raise BadRecord(TOO_LONG)
    return Record(first.where, messages, size)


class _Stream:
    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at = "", 0
        self.line = 1

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        more = self._text.read(max(_BLOCK, min(held, MAX_RECORD_CHARS - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._advance(_BLANK.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def array(self) -> Iterator[Record]:
        self.skip("[")
        while not self.skip("]"):
            if not self.peek():
                raise BadRecord("the file ends before its array does. It may be cut short; copy it again.")
            yield self.record()
            if not self.skip(",") and self.peek() not in ("]", ""):
                raise BadRecord("a comma is missing between two records of the array. Add it.")

    def record(self) -> Record:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise BadRecord(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and len(self._buffer) - self._at > MAX_RECORD_CHARS:
                    raise BadRecord(TOO_LONG) from None
                if not (cut and self._read_more()):
                    near = self._buffer[max(self._at, error.pos - 20) : error.pos + 20]
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadRecord(f"not valid JSON ({cause} near {near!r}). Fix or remove the record.") from None
            except ValueError as error:
                raise BadRecord(f"not valid JSON ({error}). Fix or remove the record.") from None
        if end - self._at > MAX_RECORD_CHARS:
            raise BadRecord(TOO_LONG)
        if self._buffer.count("{", self._at, end) + self._buffer.count("[", self._at, end) > MAX_NESTING:
            check_nesting(value)
        record = Record(f"{self._name}, line {self.line}", value, end - self._at)
        self._advance(end)
        return record
