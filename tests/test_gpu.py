"""The CPU platform against the real Transformer Engine."""

import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

SPY = Path(__file__).parent / "support/logit_spy.py"
TOYS = {
    "qwen": ["qwen35_tiny_sft_thd_config", "model=qwen35_tiny_moe", "attention.gdn=reference"],
    "nemotron": ["nemotron_3_nano_tiny_sft_config", "attention.mamba=reference"],
}


def start(*words, **variables):
    environment = {**os.environ, "RANK": "0", "WORLD_SIZE": "1", **variables}
    environment.pop("MASTER_PORT", None)
    return subprocess.Popen([sys.executable, "-m", "core_hooks", "run", *map(str, words)], env=environment)


@pytest.mark.parametrize("toy", TOYS)
def test_both_platforms_give_one_checkpoint_the_same_logits(toy, tmp_path):
    import torch

    assert start(*TOYS[toy], "--out", tmp_path / "trained").wait() == 0
    again = [*TOYS[toy], "--plugin", SPY, "dispatcher=spy", "train.train_iters=1", "checkpoint.save=null"]
    again.append(f"checkpoint.pretrained_checkpoint={tmp_path}/trained/checkpoints")
    runs = [
        start(*again, f"platform={name}", "--out", tmp_path / name, LOGITS=str(tmp_path / f"{name}.pt"))
        for name in ("cuda", "cpu")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    gpu, cpu = (torch.load(tmp_path / f"{name}.pt") for name in ("cuda", "cpu"))
    error = float((gpu - cpu).norm() / cpu.norm())
    print(toy, "relative difference of the logits", error)
    assert cpu.std() > 0.3, "the checkpoint has learned nothing"
    assert error < 0.02  # BF16 against FP32


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_context_parallel_index_is_transformer_engines(size):
    import torch
    import transformer_engine.pytorch  # noqa: F401
    import transformer_engine_torch as engine

    from megaplug_cpu.zigzag import zigzag_indices

    offsets = torch.tensor([0, *accumulate(2 * size * n for n in (1, 5, 0, 32, 3, 0))], dtype=torch.int32)
    total = int(offsets[-1])
    for rank in range(size):
        theirs = engine.thd_get_partitioned_indices(offsets.cuda(), total, size, rank)
        assert zigzag_indices(offsets, total, size, rank).tolist() == theirs.tolist()
