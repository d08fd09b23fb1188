"""`data pack`: conversations in, packed Parquet out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from core_hooks import MegaplugError
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.encoder import Encoder
from megaplug_parquet_blend.chat.template_file import read_template
from megaplug_parquet_blend.chat.tokenizer import load_tokenizer
from megaplug_parquet_blend.packing.bins import fill_rows
from megaplug_parquet_blend.packing.report import PackReport, describe_losses, describe_unused
from megaplug_parquet_blend.packing.samples import Overlong, Sampler, Tally, in_batches
from megaplug_parquet_blend.packing.workers import all_cores, ordered_map
from megaplug_parquet_blend.packing.writer import FILE_NAME, replacing, write_rows
from megaplug_parquet_blend.progress import progress_bar
from megaplug_parquet_blend.raw.files import Reader
from megaplug_parquet_blend.raw.inputs import has_splits, mixed_splits, raw_files, skipped_files
from megaplug_parquet_blend.raw.record import plain_name
from megaplug_parquet_blend.raw.shapes import check_columns
from megaplug_parquet_blend.raw.tables import HUB
from megaplug_parquet_blend.store.format import Header


def pack(
    files: str | Path | Sequence[str | Path],
    *,
    tokenizer: str | Path,
    seq_length: int,
    out: str | Path,
    pad_multiple: int = 1,
    chat_template: str | Path | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    ignore_fields: Sequence[str] = (),
    sanitize_control_tokens: bool = False,
    overlong: Overlong = "drop",
    encoding: str | None = None,
    subset: str | None = None,
    split: str = "train",
    workers: int | None = None,
    cache_dir: str | Path | None = None,
    progress: bool = True,
) -> PackReport:
    """Pack files, folders, globs or `hf://NAME` datasets into the folder `out`.

    `chat_template` is a Jinja file. An earlier pack in `out` is replaced once this one is complete.
    """
    columns, out = dict(columns or {}), Path(out).expanduser()
    _check_options(seq_length, pad_multiple, overlong, encoding, workers)
    check_columns(columns)
    specs = [files] if isinstance(files, str | Path) else files
    inputs = _inputs(specs, subset, split)
    ignored = [plain_name(name) for name in ([ignore_fields] if isinstance(ignore_fields, str) else ignore_fields)]
    template = None if chat_template is None else read_template(chat_template)
    vocabulary = load_tokenizer(tokenizer, Cache.at(cache_dir))
    if vocabulary.eos_id is None:
        raise MegaplugError(f"The tokenizer {tokenizer} has no eos_token to pad with. Set one in its config.")
    encoder = Encoder(vocabulary, template, chat_template_kwargs or {}, sanitize_control_tokens)
    header = Header(
        tokenizer=vocabulary.name,
        tokenizer_digest=vocabulary.digest,
        vocab_size=vocabulary.vocab_size,
        pad_id=vocabulary.eos_id,
        chat_template=encoder.templates["default"],
        pack_size=seq_length,
        pad_multiple=pad_multiple,
    )
    reader, tally = Reader(columns, encoding, subset, split), Tally()
    notes = reader.notes
    notes += mixed_splits(inputs)
    notes += [note for spec in specs if not str(spec).startswith(HUB) for note in skipped_files(spec, split)]
    if not encoder.has_end_token:
        notes.append("The chat template ends the assistant's turns with no special token, so none is learned.")
    replaces = (out / FILE_NAME).exists()
    sizes = [source.stat().st_size for source in inputs if isinstance(source, Path)]
    total = sum(sizes) if len(sizes) == len(inputs) else None
    with replacing(out) as file, progress_bar("Packing", total, progress) as bar:
        batches = in_batches(reader.records(inputs, bar.update))
        sampler = Sampler(encoder, header, columns, overlong, ignored)
        with closing(ordered_map(sampler, batches, workers or all_cores())) as results:
            rows = write_rows(file, fill_rows(_sequences(results, tally), seq_length), header)
        notes += describe_losses(tally.counts, tally.first, sanitize_control_tokens) + describe_unused(tally.unused)
        if not rows:
            remedy = "Raise the sequence length." if tally.counts["overlong_dropped"] else "Check the input."
            raise MegaplugError(" ".join([f"Nothing usable in {tally.counts['records']:,} records.", *notes, remedy]))
        if absent := [name for part, name in columns.items() if part not in tally.columns]:
            raise MegaplugError(f"No record has the column {absent[0]!r}. Check its name.")
    if replaces:
        notes.append("Replaced the earlier pack in that folder.")
    efficiency = tally.counts["tokens"] / (rows * seq_length)
    return PackReport(
        out=str(out),
        seq_length=seq_length,
        rows=rows,
        efficiency=efficiency,
        unused_fields={name: count for name, (count, _) in tally.unused.items()},
        notes=notes,
        **tally.counts,
    )


def _inputs(specs: Sequence[str | Path], subset: str | None, split: str) -> list[Path | str]:
    if subset is not None and not any(str(spec).startswith(HUB) for spec in specs):
        raise MegaplugError(f"--subset applies only to {HUB}NAME. Leave it out, and name the files that you want.")
    if split != "train" and not any(map(has_splits, specs)):
        raise MegaplugError(
            f"--split applies only to {HUB}NAME or a saved DatasetDict. Leave it out, and name the files that you want."
        )
    inputs: list[Path | str] = []
    for spec in specs:
        inputs += [str(spec)] if str(spec).startswith(HUB) else raw_files(spec, split)
    return inputs


def _sequences(results: Iterable[tuple[list[np.ndarray], Tally]], total: Tally) -> Iterator[np.ndarray]:
    for sequences, tally in results:
        total.add(tally)
        yield from sequences


def _check_options(
    seq_length: int, pad_multiple: int, overlong: str, encoding: str | None, workers: int | None
) -> None:
    for flag, value in (("--seq-length", seq_length), ("--pad-multiple", pad_multiple), ("--workers", workers)):
        if value is not None and not 0 < value <= 2**24:
            raise MegaplugError(f"{flag} must be between 1 and {2**24:,}, not {value}.")
    if seq_length % pad_multiple:
        raise MegaplugError(f"--seq-length {seq_length} must be a multiple of --pad-multiple {pad_multiple}.")
    if overlong not in ("drop", "truncate", "error"):
        raise MegaplugError(f"The overlong policy must be drop, truncate or error, not {overlong!r}.")
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise MegaplugError(f"Unknown encoding {encoding!r}. Use one of Python's names, such as cp1251.") from None
