"""A run's comparison with transformers on a GPU, with the real kernels. One GPU is enough."""

import os
from pathlib import Path

import pytest

from megaplug_qwen35.sizes import SAMPLE

pytestmark = pytest.mark.gpu

SUPPORT = Path(__file__).parents[1] / "support"
PLUGIN = ("--plugin", SUPPORT / "wrong_models.py", "callbacks=[stop]")
FP8 = "mixed_precision=bf16_with_fp8_current_scaling_mixed"
FUSED = "speedups=[-fused_products,-fused_adam] attention.gdn=reference"  # QuACK and FlashQLA take long to compile.
SHARED = "--share-gpus model.sequence_parallel=true"
NEAR_TIES = {"num_experts": 64, "num_experts_per_tok": 8}
"""With so many experts, BF16 sends about one token in five to another."""

HYBRID = NEAR_TIES | {"linear_num_value_heads": 8}  # FP8 needs widths that divide by 16.


@pytest.fixture
def gpu_toy(gpu_megaplug, tmp_path):
    return lambda name, **changes: gpu_megaplug.call(
        SUPPORT / "toy_families.py", "write", name=name, folder=tmp_path / "base", **changes
    )


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3_moe", NEAR_TIES, "speedups=none"),
        ("qwen3_moe", NEAR_TIES, f"speedups=none {FP8}"),
        ("qwen3", {}, "speedups=none mixed_precision=bf16_with_fp8_delayed_scaling_mixed"),
        ("qwen3_moe", {}, f"speedups=none -tp 2 -cp 2 -pp 2 -ep 2 {SHARED} --nproc 8"),
        ("glm45", {}, "speedups=none"),
        ("qwen35_moe", HYBRID, f"{FUSED} peft=lora"),
        ("qwen35_moe", HYBRID, f"{FUSED} peft=lora base_weights=fp8"),
        ("qwen35_moe", HYBRID, f"{FUSED} peft=lora base_weights=fp8 {FP8}"),
        ("qwen35_moe", HYBRID, f"{FUSED} peft=lora base_weights=nf4"),
        ("nemotron_h", {}, "speedups=none peft=lora"),
    ],
)
def test_a_right_model_raises_no_false_alarm(gpu_megaplug, gpu_toy, short, family, changes, words):
    proof = gpu_megaplug.train(*short(gpu_toy(family, **changes), *words.split(), *PLUGIN)).manifest["proof"]
    print(family, words, proof)
    assert proof["status"] == "match"


def test_training_with_cuda_graphs_goes_on_after_it(gpu_megaplug, gpu_toy, short):
    words = """speedups=none model.cuda_graph_impl=transformer_engine model.cuda_graph_modules=[mlp]
        model.use_te_rng_tracker=true rng.te_rng_tracker=true model.cuda_graph_warmup_steps=1 train.train_iters=4
        dataset.enable_offline_packing=false dataset.pad_to_max_length=true"""
    run = gpu_megaplug.train(*short(gpu_toy("qwen3"), *words.split()))
    assert run.manifest["proof"]["status"] == "match" and run.column("loss")[-1] < run.column("loss")[0]


@pytest.mark.parametrize("precision", ["mixed_precision=bf16_mixed", FP8])
def test_low_precision_hides_no_wrong_expert(gpu_megaplug, gpu_toy, short, tmp_path, precision):
    words = short(gpu_toy("qwen3_moe"), "speedups=[wrong]", precision, *PLUGIN, "--out", tmp_path / "run")
    assert "first at layer 1" in gpu_megaplug("run", *words, env={"WRONG": "expert"}).error()


@pytest.mark.parametrize("precision", ["mixed_precision=bf16_mixed", FP8])
def test_real_weights_raise_no_false_alarm(gpu_megaplug, short, precision):
    if not (folder := os.environ.get("MEGAPLUG_REAL_MODEL")):
        pytest.skip("needs a model's folder in MEGAPLUG_REAL_MODEL, such as SmolLM2-135M-Instruct's")
    data = os.environ.get("MEGAPLUG_REAL_DATA", SAMPLE / "sums.jsonl")
    words = (f"dataset.raw_train_data_path={data}", "model.seq_length=2048", "speedups=[-fused_products]", precision)
    proof = gpu_megaplug.train(*short(folder, *words, *PLUGIN)).manifest["proof"]
    print(precision, proof)
    assert proof["status"] == "match"
