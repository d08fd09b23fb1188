"""The work on a batch of records: recognise, tokenize, apply the length policy, pad."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from core_hooks import MegaplugError
from megaplug_parquet_blend.chat.encoder import Encoder
from megaplug_parquet_blend.raw.conversation import to_conversation
from megaplug_parquet_blend.raw.record import BadRecord, Record
from megaplug_parquet_blend.raw.shapes import columns_in
from megaplug_parquet_blend.raw.usage import Usage
from megaplug_parquet_blend.store.format import ID, LEARNED, Header

type Overlong = Literal["drop", "truncate", "error"]

_BATCH_CHARS = 1 << 17
_MOST_NAMES = 1000
_OTHER_NAMES = "(others)"


def in_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += record.size + 64
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    """Where each kind of loss first occurred."""
    unused: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each field that was not used, the records that have it, and the first of them."""
    columns: set[str] = field(default_factory=set)
    """The parts whose named column some record has."""

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.first = other.first | self.first
        self.columns |= other.columns
        for name, (count, where) in other.unused.items():
            self.leave(name if name in self.unused or len(self.unused) < _MOST_NAMES else _OTHER_NAMES, count, where)

    def leave(self, name: str, count: int, where: str) -> None:
        before, first = self.unused.get(name, (0, where))
        self.unused[name] = before + count, first


@dataclass(frozen=True)
class Sampler:
    encoder: Encoder
    header: Header
    columns: Mapping[str, str]
    overlong: Overlong
    ignored: Collection[str]

    def __call__(self, records: list[Record]) -> tuple[list[np.ndarray], Tally]:
        sequences, tally = [], Tally()
        for record in records:
            usage, tokens = Usage(self.ignored), None
            try:
                if conversation := to_conversation(record.value, self.columns, usage):
                    tokens = self._fit(self.encoder.encode(conversation, usage, self.header.pack_size), usage.counts)
                else:
                    usage.counts["flagged_dropped"] += 1
                if len(tally.columns) < len(self.columns):
                    tally.columns |= columns_in(record.value, self.columns)
            except BadRecord as error:
                raise MegaplugError(f"{record.where}: {error}") from None
            for name in usage.unused:
                tally.leave(name, 1, record.where)
            for event, count in usage.counts.items():
                if count:
                    tally.counts[event] += count
                    tally.first.setdefault(event, record.where)
            if tokens is not None:
                tally.counts["tokens"] += len(tokens) - 1
                tally.counts["supervised_tokens"] += int(np.count_nonzero(tokens >= LEARNED))
                if padding := -(len(tokens) - 1) % self.header.pad_multiple:
                    tokens = np.append(tokens, np.full(padding, self.header.pad_id, np.uint32))
                sequences.append(tokens)
        tally.counts.update(records=len(records), conversations=len(sequences))
        return sequences, tally

    def _fit(self, tokens: np.ndarray | None, events: Counter[str]) -> np.ndarray | None:
        limit = self.header.pack_size
        if tokens is None or (len(tokens) - 1 <= limit and tokens.max(initial=0) < LEARNED):
            events["without_target"] += 1
            return None
        if len(tokens) - 1 <= limit:
            return tokens
        if self.overlong == "error":
            count = f"{'at least ' if len(tokens) > 2 * limit else ''}{len(tokens) - 1}"
            raise BadRecord(
                f"the conversation has {count} tokens, more than the sequence length of {limit}. "
                "Raise that, or set the overlong policy to drop or truncate."
            )
        if self.overlong == "drop" or tokens[:limit].max() < LEARNED:
            events["overlong_dropped"] += 1
            return None
        events["truncated"] += 1
        return np.append(tokens[:limit], tokens[limit] & ID)
