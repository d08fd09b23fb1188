"""Packed rows compute what separate samples do, on the real Core."""

from pathlib import Path

import pytest

from megaplug_qwen35.recipes.workloads import SAMPLE

MEASURE = Path(__file__).with_name("qwen_packing.py")
MODELS = Path(__file__).with_name("qwen_models.py")
TOLERANCE = 1e-4


@pytest.fixture(scope="module", params=["qwen35_tiny", "qwen35_tiny_moe"])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def errors(megaplug, size):
    return megaplug.call(MEASURE, "compare", size=size)


@pytest.mark.parametrize("peer", ["per sample", "transformers"])
@pytest.mark.parametrize("quantity", ["logits", "gradients"])
def test_a_packed_row_equals(errors, quantity, peer):
    assert errors["intact"][f"{quantity}, {peer}"] < TOLERANCE


def test_changing_one_sample_moves_no_other(errors):
    assert errors["intact"]["itself moved"] > 0.1
    assert errors["intact"]["others moved"] < 1e-6


@pytest.mark.parametrize("part", ["convolution", "recurrence", "attention"])
def test_the_checks_notice_one_part_losing_its_boundaries(errors, part):
    assert min(errors[part].values()) > 100 * TOLERANCE, errors[part]


def test_prompts_and_padding_teach_nothing_in_the_mtp_loss_either(megaplug, size):
    moved = megaplug.call(MEASURE, "teaching", size=size)
    assert moved["learned labels"]["mtp"] > 1e-3
    assert moved["masked labels"]["all"] < 1e-6
    assert moved["padding"]["all"] < 1e-5
    if size == "qwen35_tiny":  # every real token counts towards the balance of the experts
        assert moved["sample with no target"]["all"] < 1e-6


@pytest.mark.parametrize("layout", ["released, packed", "text only, padded"])
def test_a_run_from_hugging_face_weights_starts_at_transformers_loss(megaplug, size, layout, tmp_path):
    packed = "packed" in layout
    megaplug.call(MODELS, "save", size=size, folder=tmp_path / "weights", released=packed)
    data = tmp_path / "four.jsonl"
    data.write_text("".join((SAMPLE / "sums.jsonl").read_text().splitlines(keepends=True)[:4]))
    run = megaplug.train(
        "qwen35_tiny_sft_thd_config",
        f"{'hf_model' if packed else 'checkpoint.pretrained_checkpoint'}={tmp_path / 'weights'}",
        f"dataset.raw_train_data_path={data}",
        f"dataset.enable_offline_packing={packed}",
        f"train.global_batch_size={1 if packed else 4}",
        f"train.micro_batch_size={1 if packed else 2}",
        "train.train_iters=1",
        "checkpoint.save=null",
    )
    expected = megaplug.call(MEASURE, "loss_by_transformers", size=size, conversations=4)
    assert run.metrics[0]["supervised_tokens"] == expected["supervised_tokens"]
    assert run.metrics[0]["loss"] == pytest.approx(expected["loss"], abs=TOLERANCE)
    assert run.manifest["format"] == ("thd" if packed else "padded")
    assert run.manifest["kernels"]["attention.gdn"] == ["PyTorch convolution", "PyTorch gated delta rule"]
