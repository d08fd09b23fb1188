"""For `megaplug train`: how long the training samples are, before the length of a row is chosen."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable

from core_hooks import Config
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.tokenizer import load_tokenizer
from megaplug_parquet_blend.packing.samplers import Samplers
from megaplug_parquet_blend.raw.files import Reader
from megaplug_parquet_blend.raw.record import Record, plain_name
from megaplug_parquet_blend.store.source import is_packed, open_source
from megaplug_parquet_blend.training.opener import Opener, files_for_a_run
from megaplug_parquet_blend.training.prepare import Run, template_of
from megaplug_parquet_blend.training.remedies import naming_settings
from megaplug_parquet_blend.training.splits import training_split

_SAMPLE_CHARS = 1 << 21
_LONGEST = 32
_ANY_ROW = 1 << 20


def sample_lengths(cfg: Config) -> dict[int, int]:
    """In positions of a row. Rows that will be held out count too, and weights do not."""
    data, run, cache = cfg.dataset, Run.of(cfg), Cache.at(cfg.dataset.cache_dir)
    tokenizer = load_tokenizer(run.tokenizer, cache) if run.tokenizer else None
    opener, named = Opener(data, cache, tokenizer, template_of(data, run)), training_split(data)
    counts: Counter[int] = Counter()
    for spec in named.specs:
        if named.raw and not is_packed(spec):
            counts += _estimated(spec, opener, _SAMPLE_CHARS // len(named.specs))
        else:
            for lengths in open_source(spec, cache).group_widths():
                counts.update(lengths.tolist())
    return dict(sorted(counts.items()))


@naming_settings()
def _estimated(spec: str, opener: Opener, chars: int) -> Counter[int]:
    data, files = opener.data, files_for_a_run(spec)
    samplers = Samplers(
        tokenizer=opener.tokenizer_for(spec),
        seq_length=_ANY_ROW,
        template=opener.template,
        variables=data.chat_template_kwargs or {},
        columns=data.columns or {},
        ignored=[plain_name(name) for name in data.ignore_fields or ()],
        sanitize=bool(data.sanitize_control_tokens),
    )
    sampler, header = samplers.choose(opener.kind_of(files), [])
    longest, others, total = _spread(Reader(samplers.columns, data.encoding).records(files, lambda _: None), chars)

    def lengths(records: list[Record]) -> list[int]:
        items = sampler(records)[0]
        if header.kind == "text":  # The excerpts of a document count apart, since the sample has only some.
            return [len(tokens) for tokens, _ in items]
        return [len(item) - 1 for item in items]

    counts, scale = Counter(lengths(longest)), (total - len(longest)) / max(len(others), 1)
    for number, length in enumerate(sorted(lengths(others))):
        counts[length] += round((number + 1) * scale) - round(number * scale)
    return +counts


def _spread(records: Iterable[Record], chars: int) -> tuple[list[Record], list[Record], int]:
    """The largest records, an even sample of the others with about `chars` characters, and the number of all."""
    generator, total, held, share = random.Random(0), 0, 0, 1.0
    largest: list[tuple[int, int, Record]] = []
    sample: list[tuple[float, int, Record]] = []
    for total, record in enumerate(records, 1):
        if len(largest) < _LONGEST:
            heapq.heappush(largest, (record.size, total, record))
            continue
        _, number, record = heapq.heappushpop(largest, (record.size, total, record))
        if (lot := generator.random()) < share:
            heapq.heappush(sample, (-lot, number, record))
            held += record.size + 64
        while held > chars and len(sample) > _LONGEST:
            lot, _, record = heapq.heappop(sample)
            share, held = -lot, held - record.size - 64

    def in_order(heap: list) -> list[Record]:
        return [record for _, _, record in sorted(heap, key=lambda entry: entry[1])]

    return in_order(largest), in_order(sample), total
