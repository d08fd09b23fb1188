"""The layouts that the search finds, held to `check` and to trying layouts by hand."""

import re
from pathlib import Path

import pytest

SEARCHES = Path(__file__).with_name("searches.py")
SFT, LORA, LONG = "hf_sft_config", "hf_peft_config", "model.seq_length=16384"
OFFLOAD = "optimizer.optimizer_cpu_offload=true"
CASES = [
    (recipe, model, on)
    for model in ("qwen35_35b_a3b", "nemotron_3_nano")
    for on in ("h100:8", "a100:4", "l40s:2", "h200:1", "b200:8")
    for recipe in (SFT, LORA)
]
TOO_FEW = {"l40s:2": 8, "h200:1": 2}


@pytest.fixture(scope="module")
def found(megaplug):
    cases = [[recipe, [f"model={model}", LONG], on] for recipe, model, on in CASES]
    return dict(zip(CASES, megaplug.call(SEARCHES, "searches", cases=cases), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_large_models_get_a_plan_that_passes_check_or_the_gpus_that_would_do(found, case):
    (recipe, _, on), result = case, found[case]
    if recipe == SFT and on in TOO_FEW:
        assert f"fewest GPUs that would do: {TOO_FEW[on]} " in result["refusal"]
        assert f"LoRA would fit on {on[-1]}" in result["refusal"]
        return
    report = result["check"]
    assert report["ok"] and not any("run out" in warning for warning in report["warnings"])
    assert report["memory"]["total"] == result["memory_gib"]
    assert (result["host_memory_gib"] > 0) == (OFFLOAD in result["overrides"])
    # Core offloads only under this flag. The states' types, which are what changes convergence, stay.
    assert result["changed"] == ["optimizer.use_precision_aware_optimizer"] * (OFFLOAD in result["overrides"])


def test_the_full_35b_fits_eight_h100_by_offloading_sixteen_bytes_a_parameter(found):
    result = found[SFT, "qwen35_35b_a3b", "h100:8"]
    share = float(re.search(r"offload_fraction=(\S+)", " ".join(result["overrides"]))[1])
    memory = result["check"]["memory"]
    whole = memory["parameters"] / 2**30
    assert result["host_memory_gib"] == pytest.approx(16 * share * whole, rel=0.01)
    assert 8 * memory["optimizer"] == pytest.approx(12 * (1 - share) * whole, rel=0.01)


def test_the_fewest_gpus_do_and_one_fewer_does_not(megaplug):
    cases = [[SFT, ["model=qwen35_35b_a3b", LONG], f"l40s:{count}"] for count in (8, 7, 6, 5, 4)]
    enough, *fewer = megaplug.call(SEARCHES, "searches", cases=cases)
    assert enough["check"]["ok"] and all("would do: 8 " in each["refusal"] for each in fewer)


def test_no_layout_tried_by_hand_is_faster(megaplug):
    job = {"recipe": LORA, "words": ["model=qwen35_9b", "model.seq_length=8192"], "on": "a100-40gb:2"}
    full = "model.recompute_granularity=full model.recompute_method="
    axes = [
        [
            "",
            "model.tensor_model_parallel_size=2 model.sequence_parallel=true",
            *(f"model.{kind}_parallel_size=2" for kind in ("pipeline_model", "context")),
        ],
        ["", f"{full}uniform model.recompute_num_layers=1", f"{full}block model.recompute_num_layers=32"],
        ["", "max_tokens_per_gpu=16384"],
    ]
    fitting = [speed for memory, speed in megaplug.call(SEARCHES, "by_hand", axes=axes, **job) if memory < 0.9 * 39.4]
    assert 4 < len(fitting) < 24 and min(fitting) < 0.9 * max(fitting)
    assert megaplug.call(SEARCHES, "search", **job)["tokens_per_second"] > 0.98 * max(fitting)


def test_what_the_user_sets_is_kept_and_what_cannot_work_is_named(megaplug):
    two, nano = "model=qwen35_2b", "nemotron_3_nano_peft_config"
    only_cp = [two, "train.global_batch_size=1", *(f"model.{x}_model_parallel_size=1" for x in ("tensor", "pipeline"))]
    no_offload = ["model=qwen35_35b_a3b", "optimizer.optimizer_cpu_offload=false"]
    cases = [
        [SFT, [two, "model.pipeline_model_parallel_size=2"], "h100:4"],
        [SFT, no_offload, "a100:4"],
        [SFT, [two], "h100:7"],
        [SFT, [two, "dataset.dataloader_type=cyclic"], "h100:2"],
        [SFT, [*only_cp, "model.calculate_per_token_loss=false"], "h100:2"],
        [SFT, only_cp, "h100:2"],
        [nano, [], "h200:1"],
        [nano, ["dispatcher=deepep"], "h200:1"],
    ]
    kept, held, odd, wrong, means, sums, recipes, users = megaplug.call(SEARCHES, "searches", cases=cases)
    assert kept["check"]["ok"] and not any("pipeline" in word for word in kept["overrides"])
    assert "with your optimizer.optimizer_cpu_offload" in held["refusal"]
    assert "train.global_batch_size (16)" in odd["refusal"] and "Of your 7, it can use 6" in odd["refusal"]
    assert "dataloader_type=cyclic would not keep" in wrong["refusal"] and "larger GPUs" not in wrong["refusal"]
    assert "model.context_parallel_size=2" in sums["overrides"]
    assert "CP would change how the loss is averaged" in means["refusal"]
    assert recipes["check"]["ok"] and "dispatcher=auto" in recipes["overrides"]
    assert "dispatcher=deepep, named by the user, cannot run" in users["refusal"]


def test_fitting_the_speedups_prepares_the_data_and_checks_the_weights_once(megaplug, tmp_path):
    words = ["dataset=mock", "mixed_precision=bf16_with_fp8_current_scaling_mixed"]
    job = {"recipe": "nemotron_3_nano_sft_config", "words": words, "on": "h100:8", "out": str(tmp_path)}
    result = megaplug.call(SEARCHES, "work_of_a_fitted_run", **job)
    assert any(notice.startswith("Running with ") for notice in result["notices"])
    assert (result["prepared"], result["checked"]) == (1, 1)
    assert result["keeps_catalog"], "The components that were chosen first must belong to the final request's plugins."


def test_the_rates_and_the_published_errors_come_from_the_measurements(megaplug):
    result = megaplug.call(SEARCHES, "fitted")
    assert result["found"] == pytest.approx(result["shipped"], rel=0.02)
    assert result["table"] in (Path(__file__).parents[2] / "docs/plan.md").read_text()
    assert all(row["memory"][1] == pytest.approx(row["memory"][0], 0.05) for row in result["rows"] if row["memory"][0])
    fast = [row["speed"] for row in result["rows"] if row["held_out"] and "baseline" not in row["job"]]
    assert len(fast) >= 6 and all(estimate == pytest.approx(measured, rel=0.2) for measured, estimate in fast)
    assert [round(estimate / measured - 1, 2) for measured, estimate in result["long"]] == [0.03, 0.17]
