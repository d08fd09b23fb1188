"""Measure the training samples, so that `megaplug train` can choose the sequence length."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable

from core_hooks import Config
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.tokenizer import load_tokenizer
from megaplug_parquet_blend.kinds import TEXT
from megaplug_parquet_blend.packing.preprocessors import PreprocessorFactory
from megaplug_parquet_blend.raw.files import Reader
from megaplug_parquet_blend.records import RECORD_OVERHEAD_CHARS, Record, normalize_name
from megaplug_parquet_blend.store.source import is_packed, open_source
from megaplug_parquet_blend.training.access import blend_config
from megaplug_parquet_blend.training.constraints import RunConstraints, template_override
from megaplug_parquet_blend.training.flag_hints import adding_setting_hints
from megaplug_parquet_blend.training.opener import SourceOpener, raw_files_for_run
from megaplug_parquet_blend.training.splits import training_split

_SAMPLE_CHARS = 1 << 21
_LARGEST_RECORDS = 32
_UNLIMITED_LENGTH = 1 << 20


def sample_lengths(config: Config) -> dict[int, int]:
    """Count the samples of each length, in positions of a row. Held-out rows count too, and weights do not."""
    settings = blend_config(config)
    run = RunConstraints.of(config)
    cache = Cache.at(settings.cache_dir)
    tokenizer = load_tokenizer(run.tokenizer, cache) if run.tokenizer else None
    opener = SourceOpener(settings, cache, tokenizer, template_override(settings, run))
    sources = training_split(settings)
    counts: Counter[int] = Counter()
    for spec in sources.specs:
        if sources.raw and not is_packed(spec):
            counts += _estimate_lengths(spec, opener, _SAMPLE_CHARS // len(sources.specs))
        else:
            for lengths in open_source(spec, cache).sample_widths():
                counts.update(lengths.tolist())
    return dict(sorted(counts.items()))


def unlimited_preprocessors(spec: str, opener: SourceOpener) -> PreprocessorFactory:
    """Return a factory whose preprocessors tokenize as the run does, but keep samples that are longer than a row."""
    settings = opener.settings
    return PreprocessorFactory(
        tokenizer=opener.tokenizer_for(spec),
        seq_length=_UNLIMITED_LENGTH,
        template=opener.template,
        variables=settings.chat_template_kwargs or {},
        columns=settings.columns or {},
        ignored=[normalize_name(name) for name in settings.ignore_fields or ()],
        sanitize=bool(settings.sanitize_control_tokens),
    )


@adding_setting_hints()
def _estimate_lengths(spec: str, opener: SourceOpener, chars: int) -> Counter[int]:
    """Tokenize a raw source's largest records and about `chars` characters of the others, and scale the counts up."""
    settings = opener.settings
    files = raw_files_for_run(spec)
    factory = unlimited_preprocessors(spec, opener)
    preprocess, header = factory.create(opener.kind_of(files), [])
    all_records = Reader(factory.columns, settings.encoding).records(files, lambda _: None)
    largest, others, total = _sample_records(all_records, chars)

    def lengths(records: list[Record]) -> list[int]:
        items, _ = preprocess(records)
        if header.kind == TEXT:  # Each excerpt of a document counts by itself, since only some are in the sample.
            return [len(tokens) for tokens, _ in items]
        return [len(item) - 1 for item in items]

    counts = Counter(lengths(largest))
    scale = (total - len(largest)) / max(len(others), 1)
    for number, length in enumerate(sorted(lengths(others))):
        # Rounding the running total keeps the sum of the counts right.
        counts[length] += round((number + 1) * scale) - round(number * scale)
    return +counts  # The plus drops counts of zero.


def _sample_records(records: Iterable[Record], chars: int) -> tuple[list[Record], list[Record], int]:
    """Return the largest records, a uniform sample of the others with about `chars` characters, and the total.

    Each record draws a random number, and the sample keeps those below a threshold that falls whenever it is full.
    """
    generator = random.Random(0)
    largest: list[tuple[int, int, Record]] = []
    sample: list[tuple[float, int, Record]] = []
    sample_chars = 0
    threshold = 1.0
    total = 0
    for total, record in enumerate(records, 1):
        if len(largest) < _LARGEST_RECORDS:
            heapq.heappush(largest, (record.size, total, record))
            continue
        _, number, record = heapq.heappushpop(largest, (record.size, total, record))
        draw = generator.random()
        if draw < threshold:
            heapq.heappush(sample, (-draw, number, record))
            sample_chars += record.size + RECORD_OVERHEAD_CHARS
        while sample_chars > chars and len(sample) > _LARGEST_RECORDS:
            negated_draw, _, evicted = heapq.heappop(sample)
            threshold = -negated_draw
            sample_chars -= evicted.size + RECORD_OVERHEAD_CHARS

    def in_file_order(heap: Iterable[tuple[float, int, Record]]) -> list[Record]:
        return [record for _, _, record in sorted(heap, key=lambda entry: entry[1])]

    return in_file_order(largest), in_file_order(sample), total
