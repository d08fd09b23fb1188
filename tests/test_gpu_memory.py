"""What the host does about a GPU's memory, as far as CPU ranks can show it."""

import json
import re
from pathlib import Path

import pytest

SPY = ("--plugin", Path(__file__).parent / "support/gpu_memory_spy.py")
TINY = ("qwen35_tiny_sft_thd_config", "train.train_iters=2", "model.seq_length=128", "checkpoint.save=null", *SPY)
TWO_B = "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config"


@pytest.mark.parametrize("layout", ["model=qwen35_tiny_moe -ep 2 -tp 2 model.sequence_parallel=true", "-pp 2"])
def test_no_group_has_its_first_collective_once_activations_fill_the_card(megaplug, tmp_path, layout):
    words = (*layout.split(), "--nproc", "4", "train.global_batch_size=2", "speedups=count_collectives")
    megaplug.train(*TINY, *words, env={"SPY_OUT": str(tmp_path)})
    for rank in range(4):
        first, second = json.loads((tmp_path / f"{rank}.json").read_text())
        assert sum(second[name][1] > count for name, (_, count, _) in first.items()) > 2
        assert not [what for name, (what, count, _) in first.items() if second[name][1] and not count]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rank_has_one_communicator_for_all_its_groups_of_one(megaplug, tmp_path, ranks):
    words = ("model=qwen35_tiny_moe", f"--nproc={ranks}", "train.global_batch_size=2", "speedups=count_collectives")
    megaplug.train(*TINY, *words, env={"SPY_OUT": str(tmp_path)})
    for rank in range(ranks):
        groups = json.loads((tmp_path / f"{rank}.json").read_text())[-1].values()
        assert len([what for what, count, size in groups if count and size == 1 and "GLOO" not in what]) == 1


@pytest.mark.gpu
def test_little_of_a_gpus_memory_lies_outside_the_allocator(gpu_megaplug):
    """No other process may be using that GPU."""
    run = gpu_megaplug.train(*TINY, "model=qwen35_tiny_moe", "attention.gdn=reference", "callbacks=[segments]")
    assert max(run.column("outside_gib")) < 2


@pytest.mark.parametrize(
    "error",
    [
        "NCCL error: unhandled cuda error.\nLast error:\nFailed to CUDA calloc 6291456 bytes",
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_any_lack_of_memory_is_explained(megaplug, tmp_path, error):
    message = megaplug("run", *TINY, "speedups=run_out", "--out", tmp_path, env={"SPY_ERROR": error}).error()
    assert "Rank 0 ran out of GPU memory after step 0" in message and "model.recompute_granularity=full" in message


def test_a_component_states_its_own_effect_on_the_estimate(megaplug):
    stock, hoarding = (
        megaplug("check", TWO_B, *SPY, f"speedups={name}", "--on", "h100:1", "--json").json()["memory"]
        for name in ("none", "hoard")
    )
    assert hoarding["activations"] - stock["activations"] == pytest.approx(24 * 8192 * 2**14 / 2**30)


def test_the_plan_cache_is_sized_for_experts_unless_the_user_did(megaplug):
    name, experts = "CUBLASLT_HEURISTICS_CACHE_CAPACITY", "model=qwen35_35b_a3b_slice"
    cases = [(), (experts,), (experts, f"env_vars.{name}=5")]
    assert [megaplug.show(TWO_B, *words)["config"]["env_vars"].get(name) for words in cases] == [None, 1_000_000, 5]


@pytest.mark.parametrize("name", ["forgetful", "negative"])
def test_a_component_that_spoils_the_estimate_is_named(megaplug, name):
    assert (
        f"`memory` of {name} returned" in megaplug("check", TWO_B, *SPY, f"speedups={name}", "--on", "h100:1").error()
    )


def test_merged_rows_that_do_not_fit_are_told_to_lower_the_budget(megaplug):
    result = megaplug("check", TWO_B, "max_tokens_per_gpu=65536", "--on", "h100:1")
    assert result.status and "Lower max_tokens_per_gpu from 65536" in result.stdout + result.stderr


NANO_SFT, NANO_LORA = "nemotron_3_nano_sft_config", "nemotron_3_nano_peft_config"


@pytest.mark.parametrize(
    ("words", "added"),
    [
        (NANO_SFT, None),
        (f"{NANO_LORA} -ep 4 peft.dropout=0.05 peft.dropout_position=post", "max_tokens_per_gpu=8192"),
        (f"{NANO_SFT} -tp 2", "max_tokens_per_gpu=2048"),
        (f"{NANO_SFT} mixed_precision=bf16_with_fp8_current_scaling_mixed", "speedups=none"),
    ],
)
def test_a_recipes_own_speedups_give_way_to_a_job_that_fits_without_them(megaplug, words, added):
    checked = megaplug("check", *words.split(), "--on", "h100:8", "--json").json()
    said = [notice.partition(":")[0] for notice in checked["notices"] if notice.startswith("Running with ")]
    assert said == [f"Running with {added}"] * bool(added) and checked["memory"]["total"] < 0.95 * 79.2
    for total, rest in re.findall(r"would take ([\d.]+)(.*)", "\n".join(checked["notices"])):
        assert ("Give speedups=auto" in rest) == (float(total) <= 79.2)


@pytest.mark.parametrize("word", ["speedups=auto", "max_tokens_per_gpu=8192"])
def test_speedups_that_the_user_asked_for_do_not(megaplug, word):
    result = megaplug("check", NANO_SFT, "-tp", "2", word, "--on", "h100:8")
    assert result.status and "Lower max_tokens_per_gpu from 8192" in result.stdout + result.stderr


def test_a_budget_that_merges_nothing_is_no_remedy(megaplug):
    checked = megaplug("check", NANO_SFT, "-tp", "2", "speedups=none", "--on", "h100:8", "--json").json()
    assert "it may run out. Shorten the rows" in " ".join(checked["warnings"])


@pytest.mark.parametrize(
    ("words", "budget"),
    [
        ("hf_peft_config model=qwen35_2b", 16384),
        ("hf_peft_config model=qwen35_9b", 8192),
        ("hf_peft_config model=qwen35_9b model.seq_length=8192", None),
        ("hf_peft_config model=qwen35_2b max_tokens_per_gpu=4096", None),
        ("hf_peft_config model=qwen35_2b speedups=-merged_rows", None),
        ("hf_peft_config model=qwen35_2b train.global_batch_size=1", None),
        ("qwen35_text_9b_peft_thd_1gpu_h100_bf16_config", None),
    ],
)
def test_a_generic_recipe_merges_as_many_rows_as_fit_easily(megaplug, words, budget):
    checked, as_given = (
        megaplug("check", *words.split(), *more, "--on", "h100:1", "--json").json()
        for more in ([], ["max_tokens_per_gpu=null"])
    )
    said = [notice.partition(":")[0] for notice in checked["notices"] if notice.startswith("Running with ")]
    assert said == [f"Running with max_tokens_per_gpu={budget}"] * bool(budget)
    if budget:
        assert 1.9 * as_given["memory"]["activations"] < checked["memory"]["activations"]
        assert checked["memory"]["total"] < 0.85 * 79.2
    else:
        assert checked["memory"] == as_given["memory"]
