"""An adapter on a gated delta net loads at another TP than the one that saved it."""

from itertools import chain, product
from pathlib import Path

import pytest

from core_hooks.upstream.adapter_rows import stored_rows

MODELS = Path(__file__).parents[1] / "support/exported_models.py"
SECTIONS = {"query": 24, "key": 24, "value": 48, "gate": 12}
LORA = ("qwen35_tiny_sft_thd_config", "peft=lora", "peft.dim=4", "peft.target_modules=[in_proj]")
SHORT = ("train.train_iters=4", "train.global_batch_size=1", "model.seq_length=128", "dataset.num_workers=0")


def held(rank, tp):
    return [(name, row) for name, size in SECTIONS.items() for row in range(size)[rank * size // tp :][: size // tp]]


def test_each_rank_finds_its_rows_in_any_checkpoint():
    for tp, saved_tp in product([1, 2, 3, 4], repeat=2):
        stored = [row for rank in range(saved_tp) for row in held(rank, saved_tp)]
        for rank in range(tp):
            places = stored_rows([size // tp for size in SECTIONS.values()], rank, tp, saved_tp)
            assert [stored[place] for place in chain(*places)] == held(rank, tp)


def test_a_resume_at_another_tp_keeps_the_adapters_and_their_moments(megaplug, tmp_path):
    megaplug.call(MODELS, "save_released", size="qwen35_tiny", folder=tmp_path / "base")

    def losses(*words):
        base = f"hf_model={tmp_path / 'base'}"
        portable = ("checkpoint.dist_ckpt_optim_fully_reshardable=true", "checkpoint.save_interval=2")
        run = megaplug.train(*LORA, *SHORT, base, *portable, "optimizer.lr=0.05", *words, out=tmp_path / "run")
        return run.column("loss")

    whole = losses("-tp", "2")
    assert losses("checkpoint.ckpt_step=2", "--nproc", "1") == pytest.approx(whole, rel=1e-5)
