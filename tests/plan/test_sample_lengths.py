"""The speed estimate follows the lengths of the samples."""

import json
from pathlib import Path

import pytest

from core_hooks.estimate.speed.samples import SampleLengths
from megaplug_qwen35.recipes.workloads import SAMPLE

SEARCHES = Path(__file__).with_name("searches.py")
TOKENIZER = f"tokenizer.tokenizer_model={SAMPLE / 'tokenizer'}"
LONG_ROWS = ("plan", "qwen35_2b", "--lora", "--on", "b300:1", "--seq-length", "131072")


@pytest.mark.parametrize("window", [None, 64, 512, 8192])
def test_the_mean_keys_are_those_of_a_causal_mask(window):
    counts = {100: 40, 700: 3, 4000: 1}
    keys = [
        min(query + 1, window or length) for length, n in counts.items() for query in range(length) for _ in range(n)
    ]
    assert SampleLengths(counts).mean_keys(window) == pytest.approx(sum(keys) / len(keys), abs=0.5)


def test_plan_takes_the_lengths_from_the_data_or_says_why_not(megaplug, tmp_path):
    data = f"dataset.raw_train_data_path={SAMPLE / 'sums.jsonl'}"
    short = megaplug(*LONG_ROWS, data, TOKENIZER, "--json").json()[0]
    assert short["sample_lengths"]["from_data"] and 10 < short["sample_lengths"]["mean"] < 200

    missing = megaplug(*LONG_ROWS, f"dataset.raw_train_data_path={tmp_path / 'absent.jsonl'}", "--json")
    full = missing.json()[0]
    assert "absent.jsonl does not exist" in full["sample_lengths"]["error"] and not full["sample_lengths"]["from_data"]
    assert f"The speeds do not use the data's lengths. {full['sample_lengths']['error']}\n" in missing.stderr
    assert full["tokens_per_second"] < 0.5 * short["tokens_per_second"]


def test_long_samples_weigh_by_their_tokens_and_overlong_ones_go_as_in_a_run(megaplug):
    mixed, overlong = [[128, 256], [32768, 1]], [[128, 9], [49152, 1]]
    cases = [
        [[], [[255, 1]], False],
        [[], mixed, False],
        [[], overlong, False],
        [["dataset.overlong=truncate"], overlong, False],
        [[], overlong, True],
        [["dataset.overlong=error"], overlong, False],
        [[], [[49152, 1]], False],
    ]
    job = {"recipe": "hf_peft_config", "words": ["model=qwen35_2b", "model.seq_length=32768"], "on": "b300:1"}
    even, mixed, dropped, truncated, split, *refused = megaplug.call(SEARCHES, "with_measured", cases=cases, **job)
    assert mixed["mean"] == pytest.approx(even["mean"], abs=0.1) and mixed["token_weighted_mean"] == (128 + 32768) / 2
    assert mixed["speed"] < 0.95 * even["speed"]
    assert dropped["mean"] == 128 and "About 10% are longer than a row, and count as dropped." in dropped["note"]
    assert truncated["mean"] == (9 * 128 + 32768) / 10 and split["mean"] == (9 * 128 + 49152) / 11
    assert all("up to 49,152 tokens" in each["error"] for each in refused)


def test_train_and_the_nearest_layout_are_timed_with_the_data(megaplug, tmp_path):
    (data := tmp_path / "one.jsonl").write_text(
        f"{json.dumps({'question': 'Why?', 'answer': 'It is so. ' * 9})}\n" * 200
    )
    result = megaplug.call(
        SEARCHES, "lengths_behind_train_and_advice", data=data, words=[TOKENIZER], out=tmp_path / "o"
    )
    train, advice = result["train"], result["advice"]
    assert len(train["means"]) == 1 and train["means"] == pytest.approx(advice["means"]) and train["means"][0] < 200
    assert (train["previews"], advice["previews"]) == (0, 1)
