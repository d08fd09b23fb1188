import os
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from core_hooks import MegaplugError
from megaplug_parquet_blend import preview_blend


@pytest.fixture
def two(foreign):
    return [foreign("a.parquet", 20, tag=100), foreign("b.pq", 10, tag=200, length=13, learned=4)]


def rows(dataset, indices):
    return [tuple(dataset[index]["input_ids"][:2].tolist()) for index in indices]


def of_source(drawn, tag):
    return [number for source, number in drawn if source == tag]


def test_three_to_one_reaches_the_rows(start, two):
    train = start(packed_train_data_blend=[two, [0.6, 0.2]]).train
    assert len(train) == 30
    assert [tag for tag, _ in rows(train, range(8))] == [100, 200, 100, 100, 100, 200, 100, 100]


def test_each_source_is_shuffled_and_reshuffled_when_it_wraps(start, two):
    train = start(steps=40, packed_train_data_blend=[two, [1, 1]]).train
    small = of_source(rows(train, range(80)), 200)
    epochs = [tuple(small[first : first + 10]) for first in range(0, 40, 10)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len({*epochs, tuple(range(10))}) == 5


def test_a_row_depends_on_its_index_and_the_seed_alone(start, two):
    blend = {"packed_train_data_blend": [two, [3, 1]]}
    first = rows(start(steps=30, **blend).train, range(60))
    random.seed(1)
    np.random.seed(1)
    longer = pickle.loads(pickle.dumps(start(steps=500, **blend).train))
    assert rows(longer, reversed(range(60))) == first[::-1]
    assert rows(start(steps=30, seed=5, **blend).train, range(60)) != first


def test_max_train_samples_oversamples(start, two):
    train = start(max_train_samples=80, packed_train_data_blend=[two, [1, 1]]).train
    assert Counter(rows(train, range(len(train)))) == {(100, n): 2 for n in range(20)} | {
        (200, n): 4 for n in range(10)
    }


def test_an_undersampled_blend_repeats_only_its_own_rows(start, two):
    train = start(steps=15, max_train_samples=10, packed_train_data_blend=[two, [3, 1]]).train
    first, second = rows(train, range(10)), rows(train, range(10, 20))
    assert len(set(first)) == 10
    assert sorted(first) == sorted(second)
    assert first != second


def test_a_negative_index_teaches_nothing(start, two):
    train = start(packed_train_data_blend=[two, [3, 1]]).train
    assert rows(train, [-1]) == rows(train, [29])
    assert train[29]["loss_mask"].any()
    assert not train[-1]["loss_mask"].any()
    with pytest.raises(IndexError):
        train[30]


@pytest.mark.parametrize(
    ("unit", "counts"), [("rows", [60, 60]), ("tokens", [96, 24]), ("supervised_tokens", [80, 40])]
)
def test_what_weights_count(two, unit, counts):
    assert [source.rows for source in preview_blend(two, [1, 1], samples=120, weight_unit=unit).sources] == counts


@pytest.mark.parametrize("held", [0.0, 0.2])
@pytest.mark.parametrize("samples", [7, 101])
def test_the_preview_counts_what_a_run_draws(start, foreign, samples, held):
    uneven = [([100, n, *[5] * n], [1] * (n + 1) + [0], [0]) for n in range(15)]
    sources = [foreign("a.parquet", uneven), foreign("b.parquet", 10, tag=200)]
    train = start(
        max_train_samples=samples, validation_proportion=held, packed_train_data_blend=[sources, [2, 1]]
    ).train
    items = [train[index] for index in range(samples)]
    learned = [sum(item["loss_mask"].sum() for item in items if item["source_id"] == n) for n in (0, 1)]
    first, second = preview_blend(sources, [2, 1], samples=samples, validation_proportion=held).sources
    assert first.rows == sum(item["source_id"] == 0 for item in items)
    assert second.epochs == second.rows / (10 * (1 - held))
    assert first.supervised_share == pytest.approx(learned[0] / sum(learned))


def test_a_run_reports_its_own_draws(start, two):
    report = start(steps=20, packed_train_data_blend=[two, [3, 1]]).report
    assert "a.parquet: weight 3, 30 rows, 1.50 epochs of 20, 42.9% of tokens, 60.0% of supervised tokens" in report


def test_held_out_rows_are_never_trained_on_and_always_the_same(start, two):
    run = start(steps=100, eval_iters=4, validation_proportion=0.2, packed_train_data_blend=[two, [3, 1]])
    held, trained = set(rows(run.valid, range(8))), set(rows(run.train, range(200)))
    assert Counter(tag for tag, _ in held) == {100: 4, 200: 2}
    assert len(trained) == 24
    assert not held & trained
    assert rows(run.valid, range(8)) == rows(run.valid, range(800, 808))
    batches = [run.valid.collate_fn([run.valid[index]]) for index in range(8)]
    assert all(batch["source_names"] == two for batch in batches)
    assert all(batch["tokens"][0, 0] == (100, 200)[batch["source_ids"].item()] for batch in batches)
    other = start(eval_iters=4, seed=9, validation_proportion=0.2, packed_train_data_blend=[two, [3, 1]])
    assert set(rows(other.valid, range(8))) != held


@pytest.mark.parametrize(("rows", "iterations"), [(9, 3), (400, 32)])
def test_held_out_rows_are_evaluated_unless_the_user_says_no(start, foreign, rows, iterations):
    fields = {"packed_train_data_path": foreign("a.parquet", rows), "validation_proportion": 0.6}
    run = start(eval_iters=None, **fields)
    assert run.cfg.validation.eval_iters == iterations
    assert len({run.valid[index]["input_ids"][1] for index in range(2 * iterations)}) == min(int(0.6 * rows), 64)
    off = start(eval_iters=0, **fields)
    assert (off.valid, "eval_iters is 0. Set it to" in off.report) == (None, True)
    assert start(eval_iters=None, packed_train_data_path=fields["packed_train_data_path"]).valid is None


def test_a_source_listed_twice_holds_out_the_same_rows(start, two):
    run = start(steps=50, eval_iters=4, validation_proportion=0.2, packed_train_data_blend=[two[:1] * 2, [1, 1]])
    assert not set(rows(run.valid, range(8))) & set(rows(run.train, range(100)))


def test_overlapping_sources_cannot_hold_out(start, two, tmp_path):
    with pytest.raises(MegaplugError, match="is in both"):
        start(validation_proportion=0.2, packed_train_data_blend=[[two[0], str(tmp_path)], [1, 1]])


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"seed": 1}, "seed"),
        ({"seq_length": 128}, "seq_length"),
        ({"max_train_samples": 9}, "max_train_samples"),
        ({"validation_proportion": 0.1}, "validation_proportion"),
        ({"enable_offline_packing": False}, "row format"),
        ({"weights": [1, 1]}, "weights"),
        ({"weights": [0.75, 0.25]}, None),
        ({"steps": 99}, None),
    ],
)
def test_the_fingerprint_names_what_changed(start, two, change, key):
    before = start(packed_train_data_blend=[two, [3, 1]]).fingerprint
    fields = {name: value for name, value in change.items() if name != "weights"}
    after = start(packed_train_data_blend=[two, change.get("weights", [3, 1])], **fields).fingerprint
    assert {name for name in before if before[name] != after[name]} == {key} - {None}


def test_the_fingerprint_follows_content_not_names_or_times(start, foreign, tmp_path, monkeypatch):
    monkeypatch.setattr("megaplug_parquet_blend.cache._SETTLED_NS", 0)
    path = foreign("a.parquet", 20, tag=100)
    before, stat = start(packed_train_data_path=path).fingerprint, Path(path).stat()
    table = pq.read_table(path)
    pq.write_table(table[:7], tmp_path / "part0.parquet", compression="gzip")
    pq.write_table(table[7:], tmp_path / "part1.parquet")
    assert start(packed_train_data_path=str(tmp_path / "part*")).fingerprint == before

    foreign("a.parquet", 20, tag=101)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Path(path).stat().st_size == stat.st_size
    changed = start(packed_train_data_path=path)
    assert changed.fingerprint["source 1 content"] != before["source 1 content"]
    assert changed.train[0]["input_ids"][0] == 101
