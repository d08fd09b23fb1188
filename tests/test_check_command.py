"""`megaplug check`, and `run` doing it first."""

import json
from pathlib import Path

import pytest

from core_hooks.verbs import list_entries

SIXTEEN = "qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config"
LORA = "qwen35_text_35b_a3b_peft_thd_8gpu_h100_bf16_config"
TINY = "qwen35_tiny_sft_thd_config"
SHIPPED = {
    next(iter(row["aliases"]), row["name"]): row["hardware"]
    for row in list_entries("recipes")
    if row["plugin"] in ("qwen35", "nemotron")
}


def check(megaplug, *words):
    result = megaplug("check", *words, "--json")
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert (result.status == 0) == report["ok"] == (not report["problems"])
    return report


def assert_one_each(problems, causes):
    assert sorted(cause for cause in causes for problem in problems if cause in problem) == sorted(causes), problems
    assert len(problems) == len(causes), problems


@pytest.fixture(scope="module")
def reports(megaplug):
    return megaplug.call(Path(__file__).parent / "support/many_checks.py", "on_hardware", recipes=SHIPPED)


@pytest.mark.parametrize("recipe", SHIPPED)
def test_every_shipped_recipe_passes_on_its_own_hardware(reports, recipe):
    report = reports[recipe]
    assert report["ok"] and report["problems"] == []
    assert SHIPPED[recipe] == "cpu" or 5 < report["memory"]["total"] < report["memory"]["available"]


def test_components_layout_batch_paths_and_data_are_reported_at_once(megaplug, tmp_path):
    words = ["dispatcher=deepep", "model.context_parallel_size=3", "train.global_batch_size=0"]
    words += [f"checkpoint.pretrained_checkpoint={tmp_path}", f"dataset.packed_train_data_path={tmp_path}/absent"]
    words += ["tokenizer.tokenizer_type=NullTokenizer", "tokenizer.vocab_size=512"]
    problems = check(megaplug, SIXTEEN, "--on", "gb200:24", "model.seq_length=1536", *words)["problems"]
    causes = ["dispatcher=deepep", "ETP 1 x EP 8", "linear_num_key_heads", "linear_num_value_heads"]
    assert_one_each(problems, [*causes, "global_batch_size is 0", "neither a Megatron checkpoint", "/absent"])


def test_the_files_are_checked_beside_a_problem_that_mentions_the_dataset(megaplug, tmp_path):
    words = ["model.deterministic_mode=true", f"dataset.packed_train_data_path={tmp_path}/absent"]
    assert_one_each(check(megaplug, TINY, *words)["problems"], ["dataset.enable_offline_packing=false", "/absent"])


def test_a_dataset_that_refuses_its_fields_is_not_opened(megaplug):
    problems = check(megaplug, TINY, "dataset.validation_proportion=2")["problems"]
    assert_one_each(problems, ["dataset.validation_proportion must be"])


def test_a_model_that_cannot_fit(megaplug):
    report = check(megaplug, "qwen35_text_9b_pretrain_config", "--on", "h100:1")
    assert_one_each(report["problems"], ["and has 79.2. The weights, gradients and optimizer alone take"])
    assert "recompute: " not in report["problems"][0]


def test_fp8_copies_that_cannot_fit_are_named(megaplug):
    words = (
        "qwen35_text_35b_a3b_peft_thd_1gpu_h100_bf16_config",
        "mixed_precision=bf16_with_fp8_current_scaling_mixed",
    )
    (problem,) = check(megaplug, *words, "speedups=auto", "--on", "h100:1")["problems"]
    assert "with their FP8 copies" in problem and "add base_weights=fp8" in problem


@pytest.mark.parametrize(
    ("words", "fits"),
    [
        ("qwen35_text_2b_sft_thd_1gpu_h100_bf16_config model.seq_length=65536 --on h100:1", True),
        ("qwen35_text_9b_pretrain_config model.seq_length=131072 --on h100:8", False),  # has CUDA graphs
    ],
)
def test_the_recompute_that_is_advised_works_as_given_and_is_not_advised_twice(megaplug, words, fits):
    before = check(megaplug, *words.split())
    advice = before["problems"][0].partition("turn on recompute: ")[2].partition(". ")[0].split()
    after = check(megaplug, *words.split(), *advice)
    assert after["memory"]["total"] < before["memory"]["total"]
    assert_one_each(after["problems"], [] if fits else ["over more GPUs. --ignore-memory"])


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("model.expert_model_parallel_size=4 model.expert_tensor_parallel_size=2", True),
        ("model.expert_model_parallel_size=1 model.expert_tensor_parallel_size=null", True),  # ETP follows TP
        ("model.expert_tensor_parallel_size=2 model.expert_model_parallel_size=4 peft.target_modules=[in_proj]", False),
        ("", False),
    ],
)
def test_lora_on_tensor_parallel_experts_is_refused_on_gpus(megaplug, words, refused):
    layout = ["model.tensor_model_parallel_size=2", "model.sequence_parallel=true", *words.split()]
    problems = check(megaplug, LORA, "--on", "h100:8", *layout)["problems"]
    assert_one_each(problems, ["Set model.expert_tensor_parallel_size=1"] * refused)


def test_lora_on_the_router_is_refused_with_tp(megaplug):
    job = ("nemotron_3_nano_tiny_sft_config", "peft=lora", "peft.target_modules=[router]")
    assert megaplug("show", *job).status == 0
    assert "Leave the router out" in megaplug("show", *job, "-tp", "2", "model.sequence_parallel=true").error()


def test_lora_with_tp_never_overlaps_the_shared_expert(megaplug):
    def overlaps(*words):
        return megaplug.show(*words)["config"]["model"]["moe_shared_expert_overlap"]

    job = ["nemotron_3_nano_tiny_sft_config", "model.expert_tensor_parallel_size=1"]
    tp, asked = ["-tp", "2", "model.sequence_parallel=true"], "model.moe_shared_expert_overlap=true"
    assert [overlaps(*job, *each) for each in (tp, ["peft=lora"], [*tp, "peft=lora"])] == [True, True, False]
    assert "overlap=false" in megaplug("show", *job, *tp, "peft=lora", asked).error()
    assert overlaps(*job, *tp, "peft=lora", asked, "peft.target_modules=[linear_fc1]")


def test_a_layout_that_would_train_and_then_fail_to_save(megaplug):
    assert_one_each(check(megaplug, TINY, "-pp", "2", "model.mtp_num_layers=1")["problems"], ["Core cannot save"])


def test_run_checks_first(megaplug, tmp_path):
    words = ["model=qwen35_tiny_moe", "model.expert_model_parallel_size=2", "model.expert_tensor_parallel_size=2"]
    error = megaplug("run", LORA, *words, "--out", tmp_path).error()
    assert "wrong values at ETP 2" in error and "LoRA needs weights" in error and "3 problems" in error
    assert not (tmp_path / "manifest.json").exists()


def test_mock_data_is_announced_and_never_a_default(megaplug):
    words = ("qwen35_text_9b_pretrain_config", "model=qwen35_tiny", "model.seq_length=64")
    assert_one_each(check(megaplug, *words)["problems"], ["This recipe has no training data"])
    assert "MOCK DATA" in check(megaplug, *words, "dataset=mock")["data"][0]
