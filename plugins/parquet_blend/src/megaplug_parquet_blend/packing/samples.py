"""The work on a batch of records: recognise, tokenize, apply the length policy, pad."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from megaplug_parquet_blend.chat.encoder import Encoder
from megaplug_parquet_blend.packing.tally import Tally
from megaplug_parquet_blend.raw.conversation import to_conversation
from megaplug_parquet_blend.raw.record import BadRecord, Record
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


def padded(tokens: np.ndarray, header: Header) -> np.ndarray:
    padding = -(len(tokens) - 1) % header.pad_multiple
    return np.append(tokens, np.full(padding, header.pad_id, np.uint32)) if padding else tokens


@dataclass(frozen=True)
class Sampler:
    encoder: Encoder
    header: Header
    columns: Mapping[str, str]
    overlong: Overlong
    ignored: Sequence[str]

    def __call__(self, records: list[Record]) -> tuple[list[np.ndarray], Tally]:
        sequences, tally = [], Tally()
        for record in records:
            with tally.reading(record, self.columns, self.ignored) as usage:
                if not (conversation := to_conversation(record.value, self.columns, usage)):
                    usage.counts["flagged_dropped"] += 1
                    continue
                tokens = self._fit(self.encoder.encode(conversation, usage, self.header.pack_size), usage.counts)
                if tokens is not None:
                    tally.count_tokens(tokens)
                    sequences.append(padded(tokens, self.header))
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
