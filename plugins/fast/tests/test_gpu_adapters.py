"""LoRA on a GPU, in BF16: under sequence parallelism on NCCL ranks, and at large ranks. One GPU is enough."""

import pyarrow.parquet as pq
import pytest
from fast_layouts import HERE, LAYERS, REAL_HEADS, SP, Layout, require_fused, write_inputs
from fast_one_rank import gradient_shards, relative_errors

pytestmark = pytest.mark.gpu
ROW = 512
BF16 = 0.05
"""Rounding alone moves a parameter's gradient by about 0.01."""

SPEEDUPS = {"hybrid": {*LAYERS["dense"], "fused_loss"}, "gpt": {*LAYERS["toy_qwen3"], "fused_loss", "short_attention"}}


@pytest.mark.parametrize("side", ["baseline", "speedups", "without the fix"])
@pytest.mark.parametrize("model", SPEEDUPS)
def test_sequence_parallelism_gives_one_ranks_gradients(gpu_megaplug, tmp_path, model, side):
    write_inputs(tmp_path, ROW)
    step = (gpu_megaplug, tmp_path, ROW, model)
    one_rank, _ = gradient_shards(*step, "speedups=shards")
    words = f"-tp 2 {SP} --share-gpus speedups={'auto' if side == 'speedups' else 'shards'}"
    shards, manifest = gradient_shards(*step, words, 2, "gather_inputs_in_adapters" * (side == "without the fix"))
    errors = relative_errors(shards, one_rank)
    print(f"{model}, {side}:", *(f"  {error:.4f}  {name}" for name, error in errors.items()), sep="\n")
    ran = {slot.removeprefix("speedup.") for slot, kernels in manifest["kernels"].items() if kernels}
    assert ran & SPEEDUPS[model] == (SPEEDUPS[model] if side == "speedups" else set()), manifest["notices"]
    if side == "without the fix":
        assert max(errors.values()) > 2 * BF16
    else:
        assert not {name: error for name, error in errors.items() if not error < BF16}


@pytest.mark.parametrize(("model", "rank"), [("dense", 128), ("moe", 256), ("nano", 256)])
def test_a_large_rank_trains_as_on_megatrons_layers(gpu_megaplug, tmp_path, model, rank):
    """Every step sees the same two rows, and so learns them by heart."""
    write_inputs(tmp_path, ROW)
    pq.write_table(pq.read_table(tmp_path / "rows.parquet")[:2], tmp_path / "two.parquet")
    words = f"""lora model={model} model.seq_length={ROW} peft.dim={rank} peft.alpha={rank} optimizer.lr=1e-3
        train.train_iters=8 train.global_batch_size=2 dataset.packed_train_data_path={tmp_path}/two.parquet
        checkpoint.pretrained_checkpoint={tmp_path}/base checkpoint.save=null --plugin {HERE}/fast_probe.py""".split()
    words += ["attention.gdn=reference"] if model != "nano" else REAL_HEADS.split()
    baseline = gpu_megaplug.train(*words, "speedups=none", *["attention.mamba=reference"] * (model == "nano"))
    fused = gpu_megaplug.train(*words, "speedups=[-probe,-fused_products]")  # QuACK takes long to compile
    print(*(run.column(column) for column in ("loss", "grad_norm") for run in (baseline, fused)), sep="\n")
    require_fused(Layout(model, 1, 2, ""), fused.manifest)
    learned = baseline.column("loss")[0] - baseline.column("loss")[-1]
    assert learned > 0.05
    assert fused.column("loss") == pytest.approx(baseline.column("loss"), abs=learned / 5)
    assert fused.column("grad_norm") == pytest.approx(baseline.column("grad_norm"), rel=0.1)
