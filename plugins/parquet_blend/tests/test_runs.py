"""A blend of raw files through `megaplug run`, with Bridge's own loader and training loop."""

import importlib.util
import json
import shutil

import pytest

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["megatron", "megaplug_cpu", "megaplug_qwen35"])),
    reason="needs Megatron, megaplug-cpu and megaplug-qwen35",
)

RECIPE = "qwen35_tiny_sft_thd_config"
NAMES = ("a.jsonl", "b.csv")


def overrides(folder, tokenizer, cache, weights="3,1"):
    """One conversation fills a row, so a step's supervised tokens tell which sources its four rows came from."""
    files = ",".join(f"'{folder / name}'" for name in NAMES)
    return [
        f"dataset.raw_train_data_blend=[[{files}],[{weights}]]",
        f"tokenizer.tokenizer_model={tokenizer}",
        f"dataset.cache_dir={cache}",
        "model.seq_length=128",
        "dataset.validation_proportion=0.2",
        "validation.eval_iters=1",
        "validation.eval_interval=2",
        "train.train_iters=4",
        "checkpoint.save_interval=2",
    ]


@pytest.fixture(scope="module")
def first(megaplug, tmp_path_factory, tokenizer, cache_home):
    folder = tmp_path_factory.mktemp("blend")
    records = ({"question": f"{n}", "answer": "#" * 99} for n in range(10))
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "b.csv").write_text("question;answer\n" + "".join(f"{n}{'#' * 90};#\n" for n in range(10)))
    return folder, megaplug.train(RECIPE, *overrides(folder, tokenizer, cache_home))


def test_every_step_holds_the_mix_and_validation_is_per_source(first):
    folder, run = first
    assert run.column("supervised_tokens") == [3 * 100 + 2] * 4
    assert "a.jsonl: weight 3, 12 rows, 1.50 epochs of 8 (2 more held out)" in run.stderr
    validation = run.metrics[1]["validation"]
    a, b = (validation["sources"][str(folder / name)] for name in NAMES)
    assert a != b
    assert validation["loss"] == pytest.approx((100 * a + 2 * b) / 102, rel=1e-4)


def test_a_resume_on_moved_files_packs_nothing_and_goes_on(megaplug, first, tokenizer, cache_home, tmp_path):
    folder, run = first
    moved, out = shutil.copytree(folder, tmp_path / "moved"), shutil.copytree(run.path, tmp_path / "run")
    (out / "checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    shutil.copy(out / "checkpoints/iter_0000002/train_state.pt", out / "checkpoints/latest_train_state.pt")
    shutil.rmtree(out / "checkpoints/iter_0000004")
    resumed = megaplug.train(RECIPE, *overrides(moved, tokenizer, cache_home), "--allow-changes", out=out)
    assert ("Packing" in run.stderr, "Packing" in resumed.stderr) == (True, False)
    assert "resuming from step 2" in resumed.stderr
    assert resumed.column("loss") == run.column("loss")


def test_a_resume_on_other_data_says_all_that_changed(megaplug, first, tokenizer, cache_home, tmp_path):
    folder, run = first
    changed = shutil.copytree(folder, tmp_path / "changed")
    (changed / "b.csv").write_text((folder / "b.csv").read_text().replace("7", "8"))
    words = [*overrides(changed, tokenizer, cache_home, "1,1"), "dataset.seed=5", "--allow-changes"]
    message = megaplug("run", RECIPE, *words, "--out", run.path).error()
    assert all(text in message for text in ("b.csv", "weights: was 3:1, is 1:1", "seed: was 1234, is 5"))
    assert "a.jsonl" not in message
