"""`data inspect`: check every row of a source, and show what it would teach."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from core_hooks import MegaplugError
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.tokenizer import load_tokenizer
from megaplug_parquet_blend.kinds import CONVERSATIONS, TEXT
from megaplug_parquet_blend.store import checks
from megaplug_parquet_blend.store.format import ID, LEARNED
from megaplug_parquet_blend.store.index import REAL, SUPERVISED
from megaplug_parquet_blend.store.source import Source, open_source

_BINS = 10
_BAR = 40


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """`histogram` counts conversations by length. In `samples`, learned text stands between ⟦ and ⟧.

    For another `kind`, a conversation stands for a group of samples, or for a piece of text.
    """

    source: str
    files: int
    rows: int
    conversations: int
    tokens: int
    supervised_tokens: int
    without_target: int
    longest_row: int
    pack_size: int
    efficiency: float
    headers: list[dict[str, Any]]
    histogram: list[dict[str, int]]
    samples: list[str]
    notes: list[str]
    kind: str = CONVERSATIONS

    def __str__(self) -> str:
        noun = "pieces of text" if self.kind == TEXT else self.kind
        lines = [
            f"{self.source}: {self.rows:,} valid rows in {self.files:,} file{'s' if self.files > 1 else ''}",
            f"{self.conversations:,} {noun}, {self.tokens:,} tokens, {self.supervised_tokens:,} supervised "
            f"({self.supervised_tokens / self.tokens:.1%})",
            f"Packing efficiency {self.efficiency:.1%} of {self.pack_size:,} tokens a row",
        ]
        form = "Format {format_version}, tokenizer {tokenizer}, pack size {pack_size}, pad multiple {pad_multiple}"
        lines += [
            *(form.format(**header) for header in self.headers),
            *self.notes,
            "",
            f"{noun.capitalize()} by length:",
        ]
        most = max(bar["count"] for bar in self.histogram)
        for bar in self.histogram:
            lines.append(
                f"{bar['min']:>7} -{bar['max']:>7} {bar['count']:>10,} {'#' * -(-_BAR * bar['count'] // most)}"
            )
        for number, sample in enumerate(self.samples, 1):
            lines += ["", f"Sample {number}, with the ⟦learned⟧ tokens marked:", _printable(sample)]
        return "\n".join(lines)


def inspect_source(
    source: str | Path, *, show: int = 2, tokenizer: str | Path | None = None, cache_dir: str | Path | None = None
) -> Inspection:
    """Raise `MegaplugError` at the first invalid row. `tokenizer` defaults to the one that the files record."""
    if show < 0:
        raise MegaplugError(f"--show must be 0 or more, not {show}.")
    cache = Cache.at(cache_dir)
    opened = open_source(source, cache)
    headers, notes = list(opened.headers.values()), []
    vocabulary = load_tokenizer(tokenizer, cache) if tokenizer else None
    checks.check_tokenizers([opened], vocabulary)
    if not vocabulary and headers and show:
        try:
            recorded = load_tokenizer(headers[0].tokenizer, cache)
            checks.check_tokenizers([opened], recorded)
            vocabulary = recorded
        except MegaplugError as error:
            notes.append(f"The recorded tokenizer cannot be used. {error}")
    if vocabulary or headers:
        checks.check_ids(opened, (vocabulary or headers[0]).vocab_size, "the tokenizer's")
    if show and not vocabulary:
        notes.append("Samples are shown as ids. Pass --tokenizer to read them as text.")
    longest = opened.widest("rows")[0]
    pack_size = max([longest, *(header.pack_size for header in headers)])
    if not headers:
        notes.append("The files record no pack size, so efficiency is measured against the longest row.")
    rows, conversations = opened.size("rows"), opened.size("conversations")
    chunks = (np.arange(start, min(start + 2**20, conversations)) for start in range(0, conversations, 2**20))
    without_target = sum(int((opened.tokens_in("conversations", chunk, SUPERVISED) == 0).sum()) for chunk in chunks)
    if without_target:
        notes.append(f"{without_target:,} conversations have no learned token.")
    backend = vocabulary.backend() if vocabulary and show else None
    groups = conversations // (len(opened.members) or 1)
    return Inspection(
        source=str(source),
        files=len(opened.files),
        rows=rows,
        conversations=groups,
        tokens=opened.total(REAL),
        supervised_tokens=opened.total(SUPERVISED),
        without_target=without_target,
        longest_row=longest,
        pack_size=pack_size,
        efficiency=opened.total(REAL) / (rows * pack_size),
        headers=[header.stored() for header in headers],
        histogram=_histogram(opened),
        samples=[_shown(opened, number, backend) for number in range(min(show, groups))],
        notes=notes,
        kind=opened.kind,
    )


def _histogram(source: Source) -> list[dict[str, int]]:
    longest = max(int(lengths.max()) for lengths in source.group_widths())
    step = -(-longest // _BINS)
    counts = np.zeros(-(-longest // step), np.int64)
    for lengths in source.group_widths():
        counts += np.bincount((lengths - 1) // step, minlength=len(counts))
    return [{"min": n * step + 1, "max": (n + 1) * step, "count": int(count)} for n, count in enumerate(counts)]


def _shown(source: Source, group: int, backend: Any) -> str:
    members = enumerate(source.members, group * len(source.members))
    texts = [f"[{name}]\n{_marked(source, number, backend)}" for number, name in members]
    return "\n".join(texts) or _marked(source, group, backend)


def _marked(source: Source, number: int, backend: Any) -> str:
    sample = source.read("conversations", number)
    tokens = sample.tokens[: sample.real[0] + 1]
    learned = [False, *(tokens[:-1] >= LEARNED)]
    pieces = []
    for is_learned, run in groupby(zip(learned, (tokens & ID).tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in run]
        text = backend.decode(ids, skip_special_tokens=False) if backend else " ".join(map(str, ids))
        pieces.append(f"⟦{text}⟧" if is_learned else text)
    return ("" if backend else " ").join(pieces)


def _printable(text: str) -> str:
    """Data must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
