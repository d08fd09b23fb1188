"""`megaplug rehearse` holds a recipe's layout to one process."""

import json
import runpy
from pathlib import Path

import pytest

RECOMPUTE = "model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1"
SIXTEEN = "qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config"
FAMILY_CONFIGS = Path(__file__).parent / "contracts_support/family_configs.py"
FAULTY = Path(__file__).parent / "support/boundless_stage.py"


def rehearse(megaplug, *words, **sizes):
    flags = [word for name, size in sizes.items() for word in (f"-{name}", str(size))]
    report = megaplug("rehearse", *words, *flags, "--json").json()
    assert report["ok"] and report["resumed_from"] == 2
    assert {name: report["layout"][name] for name in sizes} == sizes
    assert [step["step"] for step in report["steps"]] == [1, 2, 3, 4]
    for step in report["steps"]:
        assert (step["loss"], step["grad_norm"]) == pytest.approx((step["single_loss"], step["single_grad_norm"]), 1e-4)
    return report


@pytest.mark.slow
def test_tp_pp_cp_and_ep_with_global_batch_packing(megaplug):
    report = rehearse(megaplug, SIXTEEN, *RECOMPUTE.split(), tp=2, pp=2, cp=2, ep=4)
    assert (report["ranks"], report["layout"]["sequence_parallel"], report["layout"]["recompute"]) == (8, True, "full")
    assert "attention.gdn: reference for flash_qla" in report["replaced"] and "BF16" in report["unproven"]


@pytest.mark.slow
def test_global_batch_packing_in_a_pipeline_of_four(megaplug):
    assert rehearse(megaplug, SIXTEEN, "model.sequence_parallel=false", tp=1, pp=4, cp=1, ep=1)["ranks"] == 4


def test_raw_data_is_packed_alike_for_one_process_and_for_a_layout_that_aligns_samples(megaplug):
    rehearse(megaplug, "nemotron_3_nano_tiny_sft_config", cp=2)


@pytest.mark.slow
def test_lora_with_adapters_that_experts_share(megaplug):
    report = rehearse(megaplug, "nemotron_3_nano_peft_config", "peft.dropout=0.1", ep=2)
    assert any("counts it 2 times" in line for line in report["replaced"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sizes"), [("glm47_flash", {"tp": 2, "ep": 2}), ("deepseek_v3_671b", {"ep": 2})])
def test_a_releases_folder_with_latent_attention(megaplug, tmp_path, name, sizes):
    """DeepSeek-V3 chooses its experts by groups."""
    runpy.run_path(str(FAMILY_CONFIGS))["FAMILIES"][name]().save_pretrained(tmp_path)
    words = (f"hf_model={tmp_path}", f"model.sequence_parallel={'tp' in sizes}", "--nproc", "2")
    rehearse(megaplug, "hf_peft_config", *words, **sizes)


@pytest.mark.slow
def test_the_users_packs_in_a_pipeline_of_four_and_a_middle_stage_that_loses_its_boundaries(megaplug):
    words = ("qwen35_tiny_sft_thd_config", "model.seq_length=128", "--plugin", FAULTY)
    report = rehearse(megaplug, *words, pp=4)
    assert any(line.startswith("data: yours") for line in report["replaced"])

    result = megaplug("rehearse", *words, "-pp", "4", "attention.gdn=boundless", "--json")
    assert result.status == 1
    assert any(problem.startswith("Step 1: loss") for problem in json.loads(result.stdout)["problems"])


def test_a_layout_that_cannot_run_is_refused_before_any_rank_starts(megaplug):
    result = megaplug("rehearse", SIXTEEN, "-ep", "3")
    assert "num_moe_experts (256) does not divide by EP 3" in result.error() and "toy" not in result.stderr
