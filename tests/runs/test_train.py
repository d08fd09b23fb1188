"""From a model and a file to a tuned model, on a toy Llama."""

import json
import math
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from core_hooks.launch.ranks import free_port
from core_hooks.verbs.train import sizes
from megaplug_qwen35.recipes.workloads import SAMPLE

SUPPORT = Path(__file__).parents[1] / "support"
MODELS = SUPPORT / "exported_models.py"
QUICK = ("optimizer.lr=0.02", "dataset.num_workers=0")


def lines(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def chosen(result):
    return dict(word.split("=") for choice in result["choices"] for word in choice["overrides"])


@pytest.fixture(scope="module")
def inputs(megaplug, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    megaplug.call(MODELS, "save_llama", folder=folder / "my llama")
    (data := folder / "lang=en, it's").mkdir()
    chats = [
        [{"role": "user", "content": f"What is {number}?"}, {"role": "assistant", "content": "A number."}]
        for number in range(160)
    ]
    (data / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return folder / "my llama", data / "chats.jsonl"


@pytest.fixture(scope="module")
def tuned(megaplug, inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned") / "run"
    said = megaplug("train", *inputs, *QUICK, "--out", out, "--json")
    return SimpleNamespace(out=out, result=said.json(), stderr=said.stderr)


def test_one_command_validates_first_learns_and_exports_a_model_that_stops(megaplug, inputs, tuned):
    validations = {line["step"]: line["validation"]["loss"] for line in lines(tuned.out) if "validation" in line}
    assert validations[max(validations)] < validations[0] / 10
    assert "conversations" in tuned.stderr and tuned.result["command"] in tuned.stderr
    assert tuned.result["model"] == str(tuned.out / "model") and (tuned.out / "model/README.md").exists()
    for folder in (tuned.out, tuned.out / "model"):
        answers = megaplug("generate", folder, "--prompt", "What is 170?", "--json").json()
        assert [(each["answer"], each["stopped"]) for each in answers] == [("A number.", True)]
    before = megaplug("generate", inputs[0], "--prompt", "What is 170?", "--max-tokens", "4")
    assert before.status == 0 and "had not ended after --max-tokens 4" in before.stderr
    assert "Loading weights" not in before.stderr


def test_the_printed_command_trains_the_same_and_its_folder_generates(megaplug, inputs, tuned, tmp_path):
    words = shlex.split(tuned.result["command"])[1:-1]
    assert megaplug(*words, tmp_path / "run", "train.exit_interval=10").status == 0
    assert [line.get("loss") for line in lines(tmp_path / "run")] == [
        line.get("loss") for line in lines(tuned.out)[:11]
    ]
    answer = megaplug("generate", tmp_path / "run", "--prompt", "What is 3?", "--max-tokens", "3")
    assert answer.status == 0 and "Exporting the latest checkpoint" in answer.stderr
    assert "did not begin" in megaplug("train", *inputs, "--out", tmp_path / "run").error()


def test_the_same_command_resumes_with_the_recorded_choices(megaplug, inputs, tuned, tmp_path):
    out = tmp_path / "run"
    paused = megaplug("train", *inputs, *QUICK, "train.exit_interval=10", "--out", out, "--json").json()
    assert paused["model"] is None and lines(out)[-1]["step"] == 10
    record = json.loads((out / "train.json").read_text())
    record["sizes"][0]["reason"] = "as an earlier release saw it"
    (out / "train.json").write_text(json.dumps(record))
    resumed = megaplug("train", *inputs, *QUICK, "--out", out)
    assert "as an earlier release saw it" in resumed.stderr and "resuming from step 10" in resumed.stderr
    assert (out / "model/model.safetensors").read_bytes() == (tuned.out / "model/model.safetensors").read_bytes()
    assert megaplug("train", *inputs, *QUICK, "--out", out, "--json").json()["export"] is None
    more = (f"train.train_iters={lines(out)[-1]['step'] + 1}", "--allow-changes")
    assert megaplug("train", *inputs, *QUICK, *more, "--out", out, "--json").json()["export"]
    assert (out / "model-1/model.safetensors").read_bytes() == (tuned.out / "model/model.safetensors").read_bytes()


def test_lora_on_raw_text_as_two_tasks_of_the_batch_script(megaplug, inputs, tmp_path):
    (text := tmp_path / "book.txt").write_text("All work and no play.\n" * 60)
    out, words = tmp_path / "run", ("--lora", "4", inputs[0], text, "train.train_iters=2", *QUICK)
    script = megaplug("sbatch", "train", *words, "--out", out, "--json").json()["script"]
    assert "#SBATCH --ntasks-per-node=8" in script
    words = shlex.split(next(line for line in script.splitlines() if " -m core_hooks " in line))[4:-1]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    tasks = [step | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)} for task in range(2)]
    statuses, errors = megaplug.call(SUPPORT / "outside_launcher.py", "start", words=words, environments=tasks)
    assert statuses == [0, 0] and "raw text" in errors[0] and "LoRA merged" in errors[0] and not errors[1], errors
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["task"], manifest["hardware"], manifest["config"]["peft"]["dim"]) == ("pretrain", "cpu:2", 4)


def test_lora_on_pairs_is_dpo_and_survives_a_kill(megaplug, small, inputs, tmp_path):
    pairs = [{"prompt": f"What is {number}?", "chosen": "A number.", "rejected": "A word."} for number in range(40)]
    (file := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    words = ("train", "--lora", "4", inputs[0], file, "train.train_iters=3", "checkpoint.save_interval=1", *QUICK)
    words += ("train.global_batch_size=1", "validation.eval_iters=0", *small.words[1:], "callbacks=[faults]", "--out")
    whole = tmp_path / "whole"
    assert megaplug(*words, whole, env=small.environment()).status == 0
    assert "SIGKILL" in megaplug(*words, small.out, env=small.environment(at="iter_0000003", do="die")).error()
    without_lora = megaplug("train", *words[3:], small.out, "--allow-changes", env=small.environment())
    assert "began with adapters. Add --lora" in without_lora.error()
    assert "resuming from step 2" in megaplug(*words, small.out, env=small.environment()).stderr
    losses = [line["loss"] for line in lines(whole)]
    assert [line["loss"] for line in small.lines] == losses and losses[2] < losses[0] == pytest.approx(math.log(2))
    assert (small.out / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()


def test_a_dry_run_writes_nothing_and_a_files_settings_win_over_choices(megaplug, inputs, tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("train: {global_batch_size: 3}\nvalidation.eval_iters: 0\n")
    words = ("--lora", inputs[1], "--seq-length", "256", "--epochs", "2", "--config", settings, "--dry-run", "--json")
    result = megaplug("train", inputs[0], *words, "--out", tmp_path / "run").json()
    assert not {"train.global_batch_size", "model.seq_length", "dataset.validation_proportion"} & chosen(result).keys()
    assert {"hf_peft_config", "model.seq_length=256", "train.num_epochs=2"} < {*shlex.split(result["command"])}
    assert not (tmp_path / "run").exists()


def test_a_dry_run_takes_named_columns_and_counts_what_does_not_fit(megaplug, inputs, tmp_path):
    records = [{"ask": "What?", "reply": "word " * (300 if number % 4 else 1)} for number in range(40)]
    (data := tmp_path / "odd.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = ("dataset.columns.prompt=ask", "dataset.columns.response=reply", "--seq-length", "128", "--dry-run")
    said = megaplug("train", inputs[0], data, *words, "--out", tmp_path / "run")
    assert said.status == 0 and "without about 30 of its 40 samples" in said.stderr


def test_another_job_in_a_used_folder_is_told_whose_choices_it_gets(megaplug, inputs, tuned):
    same = megaplug("train", *inputs, *QUICK, "--out", tuned.out, "--dry-run").stderr
    other = megaplug("train", *inputs, "--lora", "--out", tuned.out, "--dry-run").stderr
    assert "the sizes that it began with" in same and "take a new --out" not in same and "take a new --out" in other


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["{model}", "missing.jsonl"], "missing.jsonl"),
        (["{model}", "train.train_iters=3"], "Name the data"),
        (["qwen35_tiny", "{data}", "base_weights=nf4", "--dry-run"], "it is for frozen weights"),
        (["qwen35_tiny", "{data}", "--lora", "--dry-run"], "LoRA needs weights to adapt, and this model has none"),
        (["{model}", "{data}", "--lora", "0"], "--lora must be above 0"),
        (["{model}", "{data}", "--epochs", "2", "train.train_iters=3"], "both give the length"),
        (["{model}", "{data}", "dataset=mock"], "dataset=mock does not recognise"),
        (["qwen35_2", "{data}"], "Did you mean qwen35_2b"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(megaplug, inputs, tmp_path, words, cause):
    words = [word.format(model=inputs[0], data=inputs[1]) for word in words]
    assert cause in megaplug("train", *words, "--out", tmp_path / "run").error()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("text", "cause"), [("{", "is damaged"), ('{"format_version": 2}', "Upgrade megaplug")])
def test_a_record_that_cannot_be_read_is_refused(megaplug, inputs, tuned, tmp_path, text, cause):
    shutil.copytree(tuned.out, tmp_path / "run")
    (tmp_path / "run/train.json").write_text(text)
    assert cause in megaplug("train", *inputs, "--out", tmp_path / "run").error()


def test_on_gpus_it_takes_the_layout_that_plan_finds(megaplug, tmp_path):
    def choose(model, gpus):
        job = {"model": model, "data": [SAMPLE / "sums.jsonl"], "overrides": [tokenizer], "out": tmp_path}
        return megaplug.call(SUPPORT / "train_choices.py", "choose_for", gpus=gpus, seq_length=16384, **job)

    tokenizer = f"tokenizer.tokenizer_model={SAMPLE / 'tokenizer'}"
    words = [word for word in choose("qwen35_9b", "h100:4") if not word.startswith(("dataset.", "train.num_epochs"))]
    assert "train.global_batch_size=4" in words
    assert megaplug("check", "hf_sft_config", *words, "train.train_iters=2", "--on", "h100:4", "--json").json()["ok"]
    assert "--lora" in choose("qwen35_9b", "rtx5090:1")


@pytest.mark.parametrize(
    ("counts", "task", "ranks", "positions", "row", "batch"),
    [
        ({200: 7400, 530: 1}, "sft", 1, 8192, 4096, 2),
        ({200: 7400, 530: 1}, "sft", 16, 8192, 1024, 16),
        ({200: 10**6}, "sft", 8, None, 4096, 16),
        ({200: 10**6, 100_000: 5}, "sft", 1, None, 16384, 4),
        ({200: 900, 100_000: 100}, "sft", 1, None, 106496, 1),
        ({200: 900, 100_000: 100}, "sft", 1, 40960, 40960, 2),
        ({100_000: 10**4}, "pretrain", 8, None, 4096, 128),
        ({20: 5}, "sft", 1, None, 128, 1),
    ],
)
def test_the_row_holds_the_samples_and_small_data_gets_small_steps(counts, task, ranks, positions, row, batch):
    lengths = sizes.Lengths(counts)
    assert sizes.choose_seq_length(lengths, task, ranks, positions) == row
    assert sizes.choose_batch_size(lengths, task, row, ranks) == batch
