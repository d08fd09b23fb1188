"""The work on the records of a `RecordKind`, each of which gives samples that stay together."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megaplug_parquet_blend.chat.encoder import Encoder
from megaplug_parquet_blend.chat.plain import PlainEncoder
from megaplug_parquet_blend.kinds import RecordKind
from megaplug_parquet_blend.packing.samples import Overlong, padded
from megaplug_parquet_blend.packing.tally import Tally
from megaplug_parquet_blend.raw.reading import Reading
from megaplug_parquet_blend.raw.record import BadRecord, Continuation, Record
from megaplug_parquet_blend.raw.usage import Usage
from megaplug_parquet_blend.store.format import LEARNED, Header


@dataclass(frozen=True)
class Group:
    sequences: list[np.ndarray]

    def __len__(self) -> int:
        """As for one sequence: one more than the positions that it takes."""
        return sum(map(len, self.sequences)) - len(self.sequences) + 1


@dataclass(frozen=True)
class GroupSampler:
    kind: RecordKind
    encoder: Encoder
    plain: Callable[[], PlainEncoder]
    header: Header
    columns: Mapping[str, str]
    overlong: Overlong
    ignored: Sequence[str]

    def __call__(self, records: list[Record]) -> tuple[list[Group], Tally]:
        groups, tally = [], Tally()
        for record in records:
            with tally.reading(record, self.columns, self.ignored) as usage:
                if not (sequences := self._sequences(record.value, usage)):
                    continue
                if self._fits(group := Group([padded(tokens, self.header) for tokens in sequences]), usage):
                    tally.count_tokens(*sequences)
                    groups.append(group)
        tally.counts.update(records=len(records), conversations=len(groups))
        return groups, tally

    def _sequences(self, record: Any, usage: Usage) -> list[np.ndarray] | None:
        reading = Reading(record, self.columns, self.kind.members, usage) if isinstance(record, dict) else None
        if reading is None or not self.kind.claims(reading.fields):
            members = self.kind.members
            missing = [name for name in members if reading and name not in reading.fields] or members
            raise BadRecord(
                f"this source is read as {self.kind.name}, and the record has no {' and '.join(missing)}. "
                f"Keep each kind in a source of its own, or pass --column {missing[0]}=NAME and the like."
            )
        if (samples := self.kind.samples(reading)) is None:
            usage.counts["flagged_dropped"] += 1
            return None
        sequences = []
        events: Counter[str] = Counter()
        for _, sample in zip(self.kind.members, samples, strict=True):
            own = Usage(self.ignored, unused=usage.unused)
            encode: Any = self.plain().continuation if isinstance(sample, Continuation) else self.encoder.encode
            sequences.append(encode(sample, own, self.header.pack_size))
            events |= own.counts  # What the samples share must not count for each.
        usage.counts.update(events)
        limit = self.header.pack_size + 1  # The ids of a longer sample may stop before its answer.
        if any(tokens is None or (len(tokens) <= limit and tokens.max() < LEARNED) for tokens in sequences):
            usage.counts["without_target"] += 1
        elif len(sequences) > 1 and len(sequences[0]) <= limit and len({each.tobytes() for each in sequences}) == 1:
            usage.counts["equal_dropped"] += 1
        else:
            return sequences
        return None

    def _fits(self, group: Group, usage: Usage) -> bool:
        if len(group) - 1 <= self.header.pack_size:
            return True
        if self.overlong == "error":
            raise BadRecord(
                f"{' and '.join(self.kind.members)} together have at least {len(group) - 1} tokens, more than the "
                f"sequence length of {self.header.pack_size}. Raise that, or set the overlong policy to drop."
            )
        usage.counts["overlong_dropped"] += 1
        return False
