"""The quick look at the samples' lengths that `megaplug plan` takes."""

import json

import huggingface_hub
import pytest

from core_hooks import MegaplugError
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.training import length_preview
from megaplug_parquet_blend.training.length_preview import preview_lengths
from megaplug_parquet_blend.training.lengths import sample_lengths

RECORDS = [{"question": f"What is {n}?", "answer": "word " * (n % 23 + 1 if n % 50 else 300)} for n in range(1000)]


def moments(counts):
    """The tokens, and the mean length weighted by tokens."""
    tokens = sum(length * count for length, count in counts.items())
    return [tokens, sum(length**2 * count for length, count in counts.items()) / tokens]


@pytest.fixture
def config(packed, start, tokenizer):
    report, _ = packed(RECORDS[:3])
    return start(tokenizer=tokenizer, packed_train_data_path=report.out, seq_length=2048).cfg


def use_raw(config, path, text):
    path.write_text(text)
    config.dataset.packed_train_data_path, config.dataset.raw_train_data_path = None, str(path)


def test_it_agrees_with_a_full_count_and_builds_no_pack_or_index(config, packed, tmp_path, monkeypatch):
    packed_path = config.dataset.packed_train_data_path = packed(RECORDS)[0].out
    cached = set(Cache.at().root.glob("*/*"))
    of_packed = preview_lengths(config)
    lines = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
    use_raw(config, tmp_path / "raw.jsonl", lines)
    of_raw = preview_lengths(config)
    assert cached and set(Cache.at().root.glob("*/*")) == cached
    exact = sample_lengths(config)
    assert of_packed == exact and moments(of_raw) == pytest.approx(moments(exact), rel=0.03)

    monkeypatch.setattr(length_preview, "_READ_CHARS", len(lines))
    use_raw(config, tmp_path / "raw.jsonl", lines * 40 + "{ This line is never reached.")
    tokens, weighted_mean = moments(exact)
    assert moments(preview_lengths(config)) == pytest.approx([40 * tokens, weighted_mean], rel=0.05)

    config.dataset.packed_train_data_path, config.dataset.raw_train_data_path = packed_path, None
    config.dataset.seq_length = 128
    with pytest.raises(MegaplugError, match="and a row has 128"):
        preview_lengths(config)


def test_short_samples_are_counted_beside_a_few_that_have_nearly_all_tokens(config, tmp_path):
    records = [{"question": f"What is {n}?", "answer": "word " * (2 if n % 10 else 30_000)} for n in range(100, 150)]
    use_raw(config, tmp_path / "raw.jsonl", "\n".join(map(json.dumps, records)))
    counts = preview_lengths(config)
    short = sum(count for length, count in counts.items() if length < 1000)
    assert (short, sum(counts.values())) == pytest.approx((45, 50))


def test_documents_are_split_and_a_blend_is_weighted(config, tmp_path):
    use_raw(config, book := tmp_path / "book.txt", "It is two. " * 30_000)
    pieces = preview_lengths(config)
    assert max(pieces) == 2048 and len(pieces) == 2
    assert moments(pieces)[0] == pytest.approx(moments(sample_lengths(config))[0], rel=0.01)

    (notes := tmp_path / "notes.jsonl").write_text('{"text": "It is two."}\n')
    config.dataset.raw_train_data_path, config.dataset.raw_train_data_blend = None, [[str(book), str(notes)], [1, 3]]
    assert moments(preview_lengths(config))[1] == pytest.approx(2048 / 4, rel=0.05)


def test_it_downloads_no_tokenizer_and_names_a_bad_line(config, tmp_path, monkeypatch):
    use_raw(config, tmp_path / "bad.jsonl", "{]")
    with pytest.raises(MegaplugError, match=r"bad\.jsonl, line 1"):
        preview_lengths(config)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("It downloaded."))
    config.tokenizer.tokenizer_model = "nobody/absent"
    with pytest.raises(MegaplugError, match="nobody/absent is not on this machine"):
        preview_lengths(config)
