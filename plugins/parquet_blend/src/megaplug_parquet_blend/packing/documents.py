"""The work on raw text: tokenize each document, and cut the long ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from megaplug_parquet_blend.chat.plain import PlainEncoder
from megaplug_parquet_blend.packing.samples import padded
from megaplug_parquet_blend.packing.tally import Tally
from megaplug_parquet_blend.raw.documents import to_excerpts
from megaplug_parquet_blend.raw.look import is_text
from megaplug_parquet_blend.raw.record import BadRecord, Record
from megaplug_parquet_blend.store.format import LEARNED, Header

type Part = tuple[np.ndarray, bool]
"""Some of a document's ids, and whether they are its last."""


@dataclass(frozen=True)
class TextSampler:
    encoder: PlainEncoder
    columns: Mapping[str, str]
    ignored: Sequence[str]
    is_chosen: bool
    """Whether the user asked for text, so that a record's `text` is read whatever else it has."""

    def __call__(self, records: list[Record]) -> tuple[list[Part], Tally]:
        parts, tally = [], Tally()
        for record in records:
            with tally.reading(record, self.columns, self.ignored) as usage:
                if not (self.is_chosen or is_text(record.value, self.columns, self.ignored)):
                    raise BadRecord(
                        "the first record is raw text, and this one is not. Keep each kind in a source of its own."
                    )
                for excerpt in to_excerpts(record.value, self.columns, usage):
                    tally.counts["records"] += excerpt.is_last
                    if excerpt.is_last and not (excerpt.before or excerpt.text.strip()):
                        usage.counts["empty_dropped"] += 1
                    else:
                        tally.counts["conversations"] += excerpt.is_last
                        parts.append((self.encoder.excerpt(excerpt, usage), excerpt.is_last))
        return parts, tally


def cut(parts: Iterable[Part], size: int, overlap: int) -> Iterator[Part]:
    """Each document in pieces that start `size` tokens apart, and share `overlap` tokens with the next."""
    held: list[np.ndarray] = []
    for tokens, is_last in parts:
        tokens = np.concatenate([*held, tokens])
        while len(tokens) > size + overlap:
            yield tokens[: size + overlap], False
            tokens = tokens[size:]
        held = [] if is_last else [tokens]
        if is_last:
            yield tokens, True


def as_sequences(parts: Iterable[Part], header: Header, tally: Tally) -> Iterator[np.ndarray]:
    """A piece's last token is only a label, and is the first input of the next. So each is learned once."""
    goes_on = False
    for piece, is_last in cut(parts, header.pack_size, overlap=1):
        tokens = piece.copy()
        tokens[:-1] |= LEARNED
        tally.count_tokens(tokens)
        tally.counts["documents_split"] += goes_on and is_last
        goes_on = not is_last
        if len(tokens) > 1:
            yield padded(tokens, header)
