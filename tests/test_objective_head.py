"""An objective gets every column of its rows, and more of the logits than its labels' log-probabilities."""

from pathlib import Path

import pytest

PLUGIN = Path(__file__).parent / "support/head_plugin.py"
WORDS = f"""qwen35_tiny_sft_thd_config --plugin {PLUGIN} train.train_iters=2 checkpoint.save=null
    validation.eval_iters=0 model.mtp_num_layers=1 dataset.num_workers=0""".split()


@pytest.mark.slow
def test_the_chunked_head_has_the_losses_and_gradients_of_whole_logits(megaplug):
    whole = megaplug.train(*WORDS, "speedups=[whole_head]")
    for speedup in ("fused_loss", "overwriting"):
        chunked = megaplug.train(*WORDS, f"speedups=[{speedup},add_column]", "objective=chunked")
        assert chunked.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
        assert chunked.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-4)


@pytest.mark.gpu
def test_on_a_gpu_the_softmax_of_fused_loss_equals_the_plain_one(gpu_megaplug):
    plain, fused = (
        gpu_megaplug.train(*WORDS, "attention.gdn=reference", "objective=chunked", f"speedups=[{names}]")
        for names in ("add_column", "fused_loss,add_column")
    )
    assert fused.manifest["kernels"]["speedup.fused_loss"] == ["Triton softmax with entropy"]
    assert fused.column("loss") == pytest.approx(plain.column("loss"), rel=1e-3)
    assert fused.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-2)


@pytest.mark.parametrize(("speedup", "is_unused"), [("whole_head", True), ("fused_loss", False)])
def test_a_speedup_that_has_only_a_head_is_reported_as_unused(megaplug, speedup, is_unused):
    checked = megaplug("check", *WORDS, f"speedups=[{speedup},add_column]", "objective=chunked")
    assert ("so it uses a head of its own" in checked.stdout + checked.stderr) == is_unused


def columns_alone_and_merged():
    import torch

    from core_hooks.step.columns import data_columns, merge_other_columns

    def row(boundaries, per_sample):
        length = boundaries[-1]
        return {
            "loss_mask": torch.ones(1, length),
            "cu_seqlens_q": torch.tensor([boundaries]),
            "pairs": torch.arange(2 * length).view(1, length, 2),
            "per_sample": torch.tensor([per_sample]),
            "per_row": torch.tensor([length]),
            "other": torch.full((1, 7), length),
        }

    rows = [row([0, 1, 3], [5, 6]), row([0, 2, 2, 4], [7, 0, 8])]
    results = (data_columns(rows[0]), merge_other_columns(rows))
    return [{name: value.tolist() for name, value in columns.items()} for columns in results]


def test_a_column_of_any_shape_reaches_the_objective_and_survives_a_merge(megaplug):
    alone, merged = megaplug.call(__file__, "columns_alone_and_merged")
    pairs = [[0, 1], [2, 3], [4, 5]]
    assert alone == {
        "loss_mask": [[1, 1, 1]],
        "pairs": [pairs],
        "per_sample": [[5, 6, 6]],
        "per_row": [[3, 3, 3]],
        "other": [[3] * 7],
    }
    assert merged == {
        "pairs": [[*pairs, *pairs, [6, 7]]],
        "per_sample": [[5, 6, 6, 7, 7, 8, 8]],
        "per_row": [[3, 3, 3, 4, 4, 4, 4]],
        "other": [[3] * 7, [4] * 7],
    }
