"""`speedups=auto` takes `cuda_graphs` where they pay and fit, and the estimates count them."""

from pathlib import Path

import pytest

STAGES = "qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config dispatcher=alltoall --on h100:16"
NANO_SFT = "nemotron_3_nano_sft_config dispatcher=alltoall model.moe_flex_dispatcher_num_sms=null --on h100:8"
SMALL_STEPS = "qwen35_text_35b_a3b_peft_thd_1gpu_h100_bf16_config train.global_batch_size=2 --on h200:1"
PLUGGED = Path(__file__).parents[3] / "tests/support/plugged.py"


def check(megaplug, words):
    checked = megaplug("check", *words.split(), "--json").json()
    return "speedup.cuda_graphs" in checked["components"], checked


def test_a_job_that_waits_for_the_cpu_gets_them_and_their_memory(megaplug):
    has_graphs, checked = check(megaplug, STAGES)
    has_them_anyway, eager = check(megaplug, f"{STAGES} speedups=-cuda_graphs")
    assert has_graphs and not has_them_anyway
    assert checked["components"]["speedup.cuda_graphs"]["reason"] == "auto"
    assert 0.3 < checked["memory"]["total"] - eager["memory"]["total"] < 2


def test_on_rounded_weights_the_logits_cannot_reuse_the_dequantized_experts_memory(megaplug):
    has_graphs, checked = check(megaplug, f"{SMALL_STEPS} base_weights=nf4")
    _, eager = check(megaplug, f"{SMALL_STEPS} base_weights=nf4 speedups=-cuda_graphs")
    assert has_graphs
    assert checked["memory"]["total"] - eager["memory"]["total"] == pytest.approx(checked["memory"]["logits"])


NAMED = {
    "too large anyway": ("qwen35_35b_a3b --lora --on l40s:1", "LoRA on rounded weights would fit on 1"),
    "it needs offload": ("qwen35_9b --lora --seq-length 262144 --on h100:1", "It would fit with speedups=auto."),
    "offload is named too": ("qwen35_9b --lora --on h100:1 offload=activations", "with the speedup cuda_graphs"),
}


@pytest.mark.parametrize(("words", "advice"), NAMED.values(), ids=NAMED)
def test_a_plan_that_fails_with_them_named_gives_the_real_cause(megaplug, words, advice):
    error = megaplug("plan", *words.split(), "speedups=[auto,cuda_graphs]").error()
    assert advice in error and "do not divide" not in error


WITHOUT = {
    "the GPU is busy": "qwen35_text_9b_peft_thd_1gpu_h100_bf16_config --on h100:1",
    "DeepEP": "nemotron_3_nano_sft_config --on h100:8",
    "all-gather under EP": "qwen35_text_35b_a3b_peft_thd_8gpu_h100_bf16_config dispatcher=allgather --on h100:8",
    "offload": f"{SMALL_STEPS} offload=activations",
    "the user's own padding": f"{STAGES} model.pad_packed_seq_alignment=null",
    "a plugin's callback": f"{STAGES} callbacks=[diary] --plugin {PLUGGED}",
}


@pytest.mark.parametrize("words", WITHOUT.values(), ids=WITHOUT)
def test_others_run_as_before_without_a_word(megaplug, words):
    has_graphs, checked = check(megaplug, words)
    assert not has_graphs and "cuda_graphs" not in str(checked["notices"])


@pytest.mark.parametrize(
    ("job", "change", "cause"),
    [
        (STAGES, "max_tokens_per_gpu=2050", "make max_tokens_per_gpu a multiple of 4"),
        (SMALL_STEPS, "train.rampup_batch_size=[1,1,100] train.train_iters=100", "it needs one batch size"),
    ],
)
def test_a_change_that_would_fail_in_training_rules_them_out(megaplug, job, change, cause):
    assert check(megaplug, job)[0] and not check(megaplug, f"{job} {change}")[0]
    assert cause in megaplug("check", *f"{job} {change} speedups=[auto,cuda_graphs] --json".split()).stdout


def test_a_job_without_room_for_them_is_told_how_to_try(megaplug):
    has_graphs, checked = check(megaplug, NANO_SFT)
    assert not has_graphs and "To try that, give 'speedups=[auto,cuda_graphs]'." in " ".join(checked["notices"])
    assert check(megaplug, f"{NANO_SFT} speedups=[auto,cuda_graphs]")[0]


def test_plan_prints_the_memory_that_the_run_will_have(megaplug):
    job = f"{STAGES} model.tensor_model_parallel_size=2 model.context_parallel_size=2 max_tokens_per_gpu=2048"
    best = megaplug("plan", *job.split(), "--json").json()[0]
    has_graphs, checked = check(megaplug, f"{job} {' '.join(best['overrides'])}")
    assert has_graphs and best["memory_gib"] == pytest.approx(checked["memory"]["total"])


@pytest.mark.parametrize(
    ("words", "is_fused"),
    [
        ("qwen35_text_9b_pretrain_config", False),
        ("qwen35_text_9b_pretrain_config speedups=auto", True),
        ("qwen35_text_9b_pretrain_config speedups=auto model.cuda_graph_impl=transformer_engine", False),
        ("qwen35_text_35b_a3b_pretrain_config speedups=auto", False),
    ],
)
def test_a_recipes_own_graphs_give_way_only_to_the_users_auto_and_not_beside_hybridep(megaplug, words, is_fused):
    _, checked = check(megaplug, f"{words} dataset=mock --on gb200:8")
    assert ("speedup.fused_gdn" in checked["components"]) == is_fused
    assert ("Running with model.cuda_graph_impl=none" in str(checked["notices"])) == is_fused
