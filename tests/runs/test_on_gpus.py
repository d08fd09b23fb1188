"""A stop, a resume and an export of a run on a GPU."""

import json
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.gpu


def test_a_stopped_run_resumes_and_its_export_has_learned(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from megaplug_qwen35.recipes.workloads import SAMPLE

    megaplug, metrics = [sys.executable, "-m", "core_hooks"], tmp_path / "run/metrics.jsonl"
    run = [*megaplug, "run", "qwen35_tiny_sft_thd_config", "attention.gdn=reference", "train.train_iters=60"]
    run += ["dataset.num_workers=2", "--keep", "1", "--out", tmp_path / "run"]
    with subprocess.Popen(run) as first:
        while first.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.01)
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 143
    subprocess.run(run, check=True, timeout=600)
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 61))

    subprocess.run([*megaplug, "export", tmp_path / "run", "--out", tmp_path / "model"], check=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model").cuda()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    chat = json.loads((SAMPLE / "sums.jsonl").read_text().splitlines()[0])["messages"][:2]
    tokens = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]]).cuda()
    prompt = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]).cuda() < prompt, -100)
    assert model.dtype == torch.bfloat16
    assert float(model(tokens, labels=labels).loss) < rows[0]["loss"] / 2
