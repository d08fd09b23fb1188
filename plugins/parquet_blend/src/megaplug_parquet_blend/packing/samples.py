"""The work on a batch of records: recognise, tokenize, apply the length policy, pad."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from core_hooks import MegaplugError
from megaplug_parquet_blend.chat.encoder import Encoder
from megaplug_parquet_blend.raw.record import BadRecord, Record
from megaplug_parquet_blend.raw.shapes import columns_in, to_conversation
from megaplug_parquet_blend.store.format import ID, LEARNED, Header

type Overlong = Literal["drop", "truncate", "error"]

_BATCH_CHARS = 1 << 17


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
    columns: set[str] = field(default_factory=set)
    """The parts whose named column some record has."""

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.first = other.first | self.first
        self.columns |= other.columns


@dataclass(frozen=True)
class Sampler:
    encoder: Encoder
    header: Header
    columns: Mapping[str, str]
    overlong: Overlong

    def __call__(self, records: list[Record]) -> tuple[list[np.ndarray], Tally]:
        sequences, tally = [], Tally()
        for record in records:
            events: Counter[str] = Counter()
            try:
                conversation = to_conversation(record.value, self.columns)
                tokens = self._fit(self.encoder.encode(conversation, events, self.header.pack_size), events)
                if len(tally.columns) < len(self.columns):
                    tally.columns |= columns_in(record.value, self.columns)
            except BadRecord as error:
                raise MegaplugError(f"{record.where}: {error}") from None
            for event, count in events.items():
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
            count = f"{'at least ' * (len(tokens) > 2 * limit)}{len(tokens) - 1}"
            raise BadRecord(
                f"the conversation has {count} tokens, more than the sequence length of {limit}. "
                "Raise that, or set the overlong policy to drop or truncate."
            )
        if self.overlong == "drop" or tokens[:limit].max() < LEARNED:
            events["overlong_dropped"] += 1
            return None
        events["truncated"] += 1
        return np.append(tokens[:limit], tokens[limit] & ID)
