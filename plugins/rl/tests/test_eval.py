"""`megaplug eval` and `generate --prompts`, on toys."""

import json
from pathlib import Path

import pytest

from core_hooks import Answer, MegaplugError
from core_hooks.inference import choose_rewards
from megaplug_parquet_blend import read_prompts
from megaplug_rl import evaluate
from megaplug_rl.prompts import Codec
from megaplug_rl.rewards.grader import Grader, Grades
from megaplug_rl.rollouts import Group, Sampler

TOYS = Path(__file__).with_name("rl_toys.py")


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen35", marks=pytest.mark.slow)])
def test_batched_greedy_answers_are_those_of_generate(megaplug, toy, sums, tmp_path, family):
    words = (toy(family), "--max-tokens", "6", "--json")
    result = megaplug("eval", *words, sums, "--reward", "regex=e", "--out", tmp_path / "out.jsonl").json()
    lines = read(tmp_path / "out.jsonl")
    alone = megaplug("generate", *words, "--prompts", sums).json()
    assert len(alone) == 12 and [{key: line[key] for key in alone[0]} for line in lines] == alone
    assert result["cut_off"] == pytest.approx(sum(not each["stopped"] for each in alone) / 12)
    assert result["rewards"]["regex"]["mean"] == pytest.approx(sum("e" in each["answer"] for each in alone) / 12)


def test_what_others_print_stays_out_of_the_json(megaplug, toy, sums, write, tmp_path):
    """Bridge's import has given the root logger a handler on stdout."""
    source = """
import logging, os
print("loading")
def noisy(**others):
    logging.warning("logged")
    os.system("echo echoed")
    return [1]
"""
    words = ("--reward", f"{write(source, 'noisy.py')}:noisy", "--limit", "1", "--max-tokens", "1", "--json")
    result = megaplug("eval", toy(), sums, *words, "--out", tmp_path / "out.jsonl")
    assert result.json()["rewards"]["noisy"]["mean"] == 1
    assert all(word in result.stderr for word in ("loading", "logged", "echoed"))


def test_sampled_answers_are_summarised_and_written(megaplug, toy, sums, tmp_path):
    rewards = ("--reward", "regex=[a-m]", "--reward", "0.5*exact")
    words = (*rewards, "--samples", "4", "--max-tokens", "6", "--limit", "10", "--out", tmp_path / "new/out.jsonl")
    printed = megaplug("eval", toy(), sums, *words).stdout
    lines = read(tmp_path / "new/out.jsonl")
    assert [line["record"] for line in lines] == [f"{sums}, line {n}" for n in range(1, 11) for _ in range(4)]
    hits = [any("a" <= letter <= "m" for letter in line["answer"]) for line in lines]
    assert [line["rewards"]["regex"] for line in lines] == hits and 0 < sum(hits) < 40
    passed = sum(any(hits[start : start + 4]) for start in range(0, 40, 4)) / 10
    assert f"regex         {sum(hits) / 40:.3f} (95% interval" in printed and f"pass@4 {passed:.3f}" in printed
    cut_off = sum(not line["stopped"] for line in lines) / 40
    assert 0 < cut_off < 1 and f"{cut_off:.1%} were cut off" in printed and "weighted sum" in printed


def test_a_reward_that_fails_costs_no_answer(megaplug, toy, sums, write, tmp_path):
    """The model is an adapter as PEFT saves it, without a tokenizer."""
    megaplug.call(TOYS, "save_adapter", base=toy(), folder=tmp_path / "adapter")
    reward = write("def late(answer, **others):\n    return [1 / (answer[0] != '#### 6')]\n", "rewards.py")
    words = (tmp_path / "adapter", sums, "--reward", f"{reward}:late", "--out", tmp_path / "out.jsonl")
    result = megaplug("eval", *words, "--max-tokens", "4")
    assert result.status == 1 and "line 3" in result.stderr and "The answers so far are in" in result.stderr
    assert [line.get("reward") for line in read(tmp_path / "out.jsonl")] == [1, 1] + [None] * 10


@pytest.mark.parametrize(
    ("opening", "text", "stopped", "score"),
    [
        ("<think>\n", "so 0", False, 0),
        ("<think>\n", "a</think>0", False, 1),
        ("<think>", "0", True, 1),
        ("", "0", False, 1),
    ],
)
def test_a_thought_that_the_template_opened_is_no_answer_if_it_is_cut_off(toy, sums, opening, text, stopped, score):
    codec = Codec(str(toy()), template="{{ messages[0].content }}" + opening)
    (prompt,) = codec.encode(read_prompts([sums], limit=1)[0])
    sampler = Sampler(engine=None, codec=codec, grader=Grader(choose_rewards(["math"])), max_tokens=1, temperature=0)
    group = Group(prompt, [Answer(tokens=[1], log_probs=[0], stopped=stopped)], [text], Grades())
    assert sampler.grade(group).grades.totals == [score]


def test_an_answer_beyond_the_models_positions_is_refused(megaplug, toy, sums, tmp_path):
    words = ("--reward", "exact", "--max-tokens", "32760", "--out", tmp_path / "out.jsonl")
    assert "trained for 32,768 positions. Lower --max-tokens to 327" in megaplug("eval", toy(), sums, *words).error()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": 0}, "--samples must be at least 1"),
        ({"samples": 2, "temperature": 0}, "all of a prompt's samples are the same"),
        ({"temperature": float("nan")}, "--temperature must be"),
        ({"generator": "transformer"}, "Did you mean transformers?"),
        ({"out": __file__}, "exists. Delete it"),
        ({"columns": {"promt": "x"}}, "Did you mean prompt?"),
        ({}, "/no/model does not exist"),
    ],
)
def test_a_mistake_names_its_remedy(sums, arguments, message):
    with pytest.raises(MegaplugError) as refusal:
        evaluate("/no/model", sums, "exact", **arguments)
    assert message in str(refusal.value)


def test_a_negative_weight_may_follow_its_flag(megaplug, toy, sums, tmp_path):
    words = ("--reward", "-0.5*regex=^", "--max-tokens", "1", "--out", tmp_path / "out.jsonl", "--json")
    assert megaplug("eval", toy(), sums, *words).json()["total"]["mean"] == -0.5
