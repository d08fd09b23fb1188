"""The providers: folders that they refuse, and their shrunken forms."""

import json
from pathlib import Path

import pytest

WIDE = {"tensor_model_parallel_size": 8, "sequence_parallel": True, "expert_model_parallel_size": 8}
STAGED = "MEMEM*EMEMEM*|EMEMEM*EMEMEM|*EMEMEM*EMEME|MEM*EMEMEMEME"
CASES = {
    "nano": WIDE,
    "slice": {"model": "nemotron_3_nano_slice", **WIDE, "expert_tensor_parallel_size": 8},
    "tiny": {"model": "nemotron_3_nano_tiny", **WIDE, "context_parallel_size": 2},
    "EP64": {"expert_model_parallel_size": 64},
    "PP4": {"pipeline_model_parallel_size": 4},
    "uneven": {"pipeline_model_parallel_size": 3, "num_layers_in_first_pipeline_stage": 16},
    "virtual": {"pipeline_model_parallel_size": 2, "hybrid_layer_pattern": STAGED},
    "recompute": {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 20},
    "grouped routing": {"moe_router_num_groups": 8, "moe_router_group_topk": 2},
}


@pytest.fixture(scope="module")
def shrunk(megaplug):
    return megaplug.call(Path(__file__).with_name("nano_configs.py"), "shrunk", cases=CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_toy_keeps_the_layout_the_head_counts_and_the_routing(shrunk, case):
    real, toy = shrunk[case]["real"], shrunk[case]["toy"]
    kept = [name for name in real if name.endswith(("parallel_size", "_heads", "_groups")) or "moe_router" in name]
    assert {name: toy[name] for name in kept} == {name: real[name] for name in kept}
    assert toy["hidden_size"] == 64 and toy["num_layers"] <= 12 and set(toy["hybrid_layer_pattern"]) >= set("ME*")
    assert toy["num_moe_experts"] % toy["expert_model_parallel_size"] == 0
    assert toy["moe_ffn_hidden_size"] % toy["expert_tensor_parallel_size"] == 0
    assert toy["moe_shared_expert_intermediate_size"] % toy["tensor_model_parallel_size"] == 0
    reachable = toy["num_moe_experts"] // toy["moe_router_num_groups"] * toy["moe_router_group_topk"]
    assert reachable > toy["moe_router_topk"]


def test_every_pipeline_stage_of_a_toy_has_every_kind_of_layer(shrunk):
    patterns = {case: shrunk[case]["toy"]["hybrid_layer_pattern"] for case in ("nano", "PP4", "uneven", "virtual")}
    assert patterns == {"nano": "ME*", "PP4": "ME*" * 4, "uneven": "ME*" * 3, "virtual": "ME*|ME*|ME*|ME*"}
    assert shrunk["uneven"]["toy"]["num_layers_in_first_pipeline_stage"] == 3
    assert shrunk["recompute"]["toy"]["recompute_num_layers"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "llama"}, "holds a llama model"), ({"conv_kernel": 3}, "always computes conv_kernel=4")],
)
def test_a_folder_that_megatron_would_compute_differently_is_refused(megaplug, nano_folder, tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((nano_folder / "config.json").read_text()) | change))
    (tmp_path / "model.safetensors").symlink_to(nano_folder / "model.safetensors")
    words = ("nemotron_3_nano_tiny_sft_config", "model=nemotron_h", f"hf_model={tmp_path}")
    assert message in megaplug("show", *words).error()


def test_a_toy_lightning_gives_transformers_logits_and_trains_its_mtp_layer(megaplug, tmp_path):
    found = megaplug.call(Path(__file__).with_name("nano_lightning.py"), "compare", folder=str(tmp_path / "model"))
    assert found["pattern"] == "MEM*EM*E/*E" and found["logits"] < 1e-4 and found["mtp gradient"] > 1e-4
