"""On real NCCL ranks, replayed CUDA graphs give the losses and gradients of the eager fused layers."""

from itertools import product

import pytest
from fast_layouts import (
    ALONE,
    FAMILIES,
    FULL_RECOMPUTE,
    REAL_HEADS,
    RECIPES,
    Layout,
    errors,
    probed_steps,
    write_inputs,
)

pytestmark = pytest.mark.gpu
ROW = 512
STEPS = 4
"""The first is eager and the second is captured. Each has other weights and rows."""

FP8 = f"mixed_precision=bf16_with_fp8_current_scaling_mixed model.num_layers=4 {FULL_RECOMPUTE}"
FLASH_QLA = """attention.gdn=flash_qla model.linear_key_head_dim=128 model.linear_value_head_dim=128
    model.linear_num_key_heads=8 model.linear_num_value_heads=16"""
LAYOUTS = {
    **ALONE,
    **RECIPES,
    **{name: layout for name, layout in FAMILIES.items() if name != "DeepSeek-V3"},  # Latent attention is not fused.
    "FP8": Layout("toy_qwen3_moe", 1, 2, FP8),
    "overflow": Layout("moe", 2, 2, "-cp 2 -ep 2 ddp.overlap_grad_reduce=true ddp.bucket_size=4096", skewed_step=2),
    "FlashQLA, long once": Layout("moe", 2, 2, f"-cp 2 -ep 2 {FLASH_QLA} {FULL_RECOMPUTE}", long_step=2),
    "Triton attention, long once": Layout("toy_gpt_oss", 1, 2, "model.kv_channels=64", long_step=2),
}
ONLY_LORA = {
    "NF4": Layout("toy_qwen3_moe", 1, 2, f"base_weights=nf4 {FULL_RECOMPUTE}"),
    "FP8 weights": Layout("toy_qwen3_moe", 2, 2, f"base_weights=fp8 -ep 2 {FP8}"),
}
CASES = [*product(LAYOUTS, ("full", "lora")), *product(ONLY_LORA, ("lora",))]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_replays_equal_the_eager_passes(gpu_megaplug, tmp_path, name, recipe):
    """Both sides run the same kernels. Only the order of atomic additions differs, and so a few roundings."""
    write_inputs(tmp_path, ROW)
    layout = (LAYOUTS | ONLY_LORA)[name]
    more = ["--share-gpus", *(REAL_HEADS.split() if layout.model == "nano" else ())]
    if "scheduler" in layout.words:  # The graphs pad its rows, and both sides must have the same.
        more.append("model.pad_packed_seq_alignment=max")
    run = (STEPS, gpu_megaplug, tmp_path, ROW, recipe, layout)
    eager, _ = probed_steps(*run, "-cuda_graphs", *more)
    found, manifest = probed_steps(*run, "[auto,cuda_graphs]", *more)
    assert "without cuda_graphs" not in " ".join(manifest["notices"])
    for sizes in map(errors, found, eager):
        assert not {name: each for name, each in sizes.items() if not each[0] <= 5e-3 * each[1]}
