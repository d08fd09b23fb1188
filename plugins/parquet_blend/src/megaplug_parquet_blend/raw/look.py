"""Tell a record's kind. The first record decides for a whole source."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from core_hooks import MegaplugError
from megaplug_parquet_blend.kinds import CONVERSATIONS, TEXT, RecordKind, added_kinds
from megaplug_parquet_blend.raw.conversation import to_conversation
from megaplug_parquet_blend.raw.files import Reader
from megaplug_parquet_blend.raw.record import BadRecord, Excerpt, Record
from megaplug_parquet_blend.raw.shapes import has_conversation
from megaplug_parquet_blend.raw.usage import Usage


def first_record(files: Sequence[Path], columns: Mapping[str, str], encoding: str | None) -> Record | None:
    with closing(Reader(columns, encoding).records(files, lambda _: None)) as records:
        return next(records, None)


def claimant(record: Any, columns: Mapping[str, str], ignored: Sequence[str]) -> RecordKind | None:
    """The kind of another plugin that takes the record, unless the user has named a conversation's answer."""
    for kind in added_kinds().values():
        if columns.keys() & set(kind.members):
            return kind
        is_open = isinstance(record, dict) and not columns.keys() & {"messages", "response", "text"}
        if is_open and kind.claims(Usage(ignored).fields(record)):
            return kind
    return None


def is_text(record: Any, columns: Mapping[str, str], ignored: Sequence[str]) -> bool:
    """Many sets of conversations also have a `text`, which is the conversation as some template wrote it."""
    if "text" in columns or isinstance(record, Excerpt):
        return True
    fields = Usage(ignored).fields(record) if isinstance(record, dict) else {}
    return "text" in fields and not columns and not has_conversation(fields)


def kind_of(record: Record | None, columns: Mapping[str, str], ignored: Sequence[str]) -> str | RecordKind:
    """What can be read as a conversation is one, even if another kind claims it too."""
    if record is None:
        return CONVERSATIONS
    try:
        if (other := claimant(record.value, columns, ignored)) is None:
            return TEXT if is_text(record.value, columns, ignored) else CONVERSATIONS
    except BadRecord as error:
        raise MegaplugError(f"{record.where}: {error}") from None
    if columns.keys() & set(other.members):
        return other
    try:
        return CONVERSATIONS if to_conversation(record.value, columns, Usage(ignored)) else other
    except BadRecord:
        return other
