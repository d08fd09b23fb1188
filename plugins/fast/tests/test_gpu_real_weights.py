"""With real weights and real data, the fused path learns as the baseline does."""

import os

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", ["hf_peft_config", "hf_sft_config"])
def test_the_fused_path_reaches_the_baselines_held_out_loss(gpu_megaplug, recipe):
    model, data = (os.environ.get(name) for name in ("MEGAPLUG_REAL_MODEL", "MEGAPLUG_REAL_DATA"))
    if not (model and data):
        pytest.skip("needs SmolLM2-135M-Instruct in MEGAPLUG_REAL_MODEL, and GSM8K in MEGAPLUG_REAL_DATA")
    words = f"""{recipe} hf_model={model} dataset.raw_train_data_path={data} dataset.validation_proportion=0.1
        model.seq_length=2048 train.global_batch_size=2 train.num_epochs=null train.train_iters=30
        optimizer.lr={"1e-3" if "peft" in recipe else "1e-4"} checkpoint.save=null""".split()
    baseline, fused = (gpu_megaplug.train(*words, f"speedups={each}") for each in ("none", "auto"))
    assert fused.manifest["kernels"]["speedup.fused_attention"] and fused.manifest["kernels"]["speedup.fused_mlp"]
    (start, *_, wanted), (*_, found) = (held_out_losses(run) for run in (baseline, fused))
    print(recipe, f"from {start:.4f} to {wanted:.4f}, and fused to {found:.4f}")
    assert wanted < start - 0.1
    assert found == pytest.approx(wanted, abs=0.02 * (start - wanted))


def held_out_losses(run):
    return [row["validation"]["loss"] for row in run.lines if row.get("validation")]
