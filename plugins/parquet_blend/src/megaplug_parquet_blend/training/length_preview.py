"""Estimate the samples' lengths from the start of a few files, so that `megaplug plan` is quick on data of any size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from core_hooks import Config, MegaplugError
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.tokenizer import load_tokenizer
from megaplug_parquet_blend.kinds import TEXT
from megaplug_parquet_blend.packing.groups import Group
from megaplug_parquet_blend.paths import expand_source
from megaplug_parquet_blend.raw.files import Reader
from megaplug_parquet_blend.records import RECORD_OVERHEAD_CHARS, Excerpt, Record
from megaplug_parquet_blend.store.format import is_parquet
from megaplug_parquet_blend.store.shard import open_shard, read_rows
from megaplug_parquet_blend.store.source import is_packed
from megaplug_parquet_blend.training.access import blend_config
from megaplug_parquet_blend.training.constraints import RunConstraints, template_override
from megaplug_parquet_blend.training.flag_hints import adding_setting_hints
from megaplug_parquet_blend.training.lengths import unlimited_preprocessors
from megaplug_parquet_blend.training.opener import SourceOpener, raw_files_for_run
from megaplug_parquet_blend.training.splits import training_split

type Counts = list[tuple[int, float]]
"""Each entry is a length in tokens, and the estimated number of sequences that have it."""

_MAX_FILES = 8
_READ_TOKENS = 1 << 22
_READ_CHARS = 1 << 23
_BUFFER_CHARS = 1 << 21
_TOKENIZED_CHARS = 1 << 19
_MIN_TOKENIZED_RECORDS = 4
_MAX_TOKENIZED_RECORDS = 256


def preview_lengths(config: Config) -> dict[int, float]:
    """Estimate how often the run meets a sequence of each length. Nothing is downloaded, packed or indexed."""
    settings = blend_config(config)
    row_length = settings.seq_length
    sources = training_split(settings)
    budget_share = 1 / len(sources.specs)
    counts: dict[int, float] = defaultdict(float)
    for number, spec in enumerate(sources.specs):
        if sources.raw and not is_packed(spec):
            found = _raw_counts(spec, config, budget_share)
        else:
            found = _packed_counts(spec, row_length, budget_share)
        scale = 1.0
        if sources.weights and len(sources.specs) > 1:
            # A packed row has about as many tokens as any other, so a source's weight is its share of the tokens.
            kept = [each for each in found if each[0] <= row_length or settings.overlong == "truncate"]
            tokens = sum(min(length, row_length) * count for length, count in kept or found)
            scale = sources.weights[number] / (tokens or 1)
        for length, count in found:
            counts[length] += count * scale
    return dict(counts)


def _spread(files: Sequence[Path]) -> Sequence[Path]:
    return files[:: math.ceil(len(files) / _MAX_FILES)]


def _packed_counts(spec: str, row_length: int, budget_share: float) -> Counts:
    files = expand_source(spec, is_parquet, "Parquet files (.parquet or .pq)")
    chosen = _spread(files)
    counts: Counts = []
    for path in chosen:
        batches = []
        rows = tokens = 0
        with open_shard(path) as file:
            total_rows = file.metadata.num_rows
            for batch in read_rows(file, path):
                batches.append(batch.lengths - 1)  # A sequence's last token is only a label.
                rows += len(batch.counts)
                tokens += len(batch.tokens)
                if tokens >= _READ_TOKENS * budget_share / len(chosen):
                    break
        if rows:
            lengths, numbers = np.unique(np.concatenate(batches), return_counts=True)
            scale = total_rows / rows * len(files) / len(chosen)
            counts += zip(lengths.tolist(), (numbers * scale).tolist(), strict=True)
    longest = max((length for length, _ in counts), default=0)
    if longest > row_length:
        raise MegaplugError(
            f"{spec} has a sample of {longest:,} tokens, and a row has {row_length:,}. "
            "Raise the sequence length, or pack it again."
        )
    return counts


@adding_setting_hints()
def _raw_counts(spec: str, config: Config, budget_share: float) -> Counts:
    files = raw_files_for_run(spec)
    opener = _open_without_download(config)
    settings = opener.settings
    factory = unlimited_preprocessors(spec, opener)
    reader = Reader(factory.columns, settings.encoding)
    chosen = _spread(files)
    records: list[tuple[Record, int, float]] = []
    for path in chosen:
        read, scale = _read_start(reader, path, _READ_CHARS * budget_share / len(chosen))
        records += [(record, chars, scale * len(files) / len(chosen)) for record, chars in read]
    if not records:
        return []

    preprocess, header = factory.create(opener.kind_of(files), [])
    row_length = settings.seq_length
    counts: Counts = []
    for record, chars, count in _representatives(records, _TOKENIZED_CHARS * budget_share):
        items, _ = preprocess([record])
        if header.kind == TEXT:
            # Only the first excerpt of a .txt file is tokenized, and stands for the rest.
            tokens = round(sum(len(ids) for ids, _ in items) * chars / max(record.size, 1))
            whole_rows, rest = divmod(max(tokens - 1, 0), row_length)
            counts += [(row_length, whole_rows * count), (rest, count)]
            continue
        for item in items:
            # The members of a group attend separately, but a group that is longer than a row is dropped as a whole.
            sequences = item.sequences if isinstance(item, Group) and len(item) - 1 <= row_length else [item]
            counts += [(len(sequence) - 1, count) for sequence in sequences]
    return [(length, count) for length, count in counts if length and count]


def _open_without_download(config: Config) -> SourceOpener:
    settings = blend_config(config)
    run = RunConstraints.of(config, download=False)
    cache = Cache.at(settings.cache_dir)
    tokenizer = load_tokenizer(run.tokenizer, cache) if run.tokenizer else None
    return SourceOpener(settings, cache, tokenizer, template_override(settings, run))


def _read_start(reader: Reader, path: Path, budget: float) -> tuple[list[tuple[Record, int]], float]:
    """Read about `budget` characters. Return each record with its size, and how many times longer the file is.

    A .txt file comes in excerpts. Only its first is returned, with the size of all.
    """
    records: list[tuple[Record, int]] = []
    bytes_read: list[int] = []
    spent = 0
    position = 0
    with closing(reader.records([path], bytes_read.append)) as stream:
        for record in stream:
            # The reader buffers, so its position matches the records only at the moment when it reads on.
            if spent >= budget and position and (bytes_read or spent >= budget + _BUFFER_CHARS):
                return records, path.stat().st_size / position
            position += sum(bytes_read)
            bytes_read.clear()
            if records and isinstance(record.value, Excerpt):
                first, chars = records.pop()
                records.append((first, chars + record.size))
            else:
                records.append((record, record.size))
            spent += record.size + RECORD_OVERHEAD_CHARS
    return records, 1


def _representatives(
    records: Iterable[tuple[Record, int, float]], budget: float
) -> Iterator[tuple[Record, int, float]]:
    """Choose records of about `budget` characters in all. Each comes with its size and the number that it stands for.

    The records are sorted by size and cut into equal shares of the characters, and each share gives its middle one.
    A few long samples with many of the tokens are then sure to be among them. Each power of two in size is cut by
    itself, so that short samples are counted even if they have few of the tokens.
    """
    ordered = sorted(records, key=lambda each: each[1])
    sizes = np.array([max(chars, 1) for _, chars, _ in ordered])
    masses = sizes * np.array([count for _, _, count in ordered], float)
    typical_size = np.average(sizes, weights=masses)
    shares = int(np.clip(budget / typical_size, _MIN_TOKENIZED_RECORDS, _MAX_TOKENIZED_RECORDS))
    if len(ordered) <= shares:
        yield from ordered
        return
    powers = np.log2(sizes).astype(int)
    for power in np.unique(powers):
        members = np.flatnonzero(powers == power)
        mass = masses[members].sum()
        parts = max(1, round(shares * mass / masses.sum()))
        share = mass / parts
        middles = members[np.searchsorted(masses[members].cumsum(), (np.arange(parts) + 0.5) * share)]
        for index, times in zip(*np.unique(middles, return_counts=True), strict=True):
            record, chars, _ = ordered[index]
            yield record, chars, float(times * share / sizes[index])
