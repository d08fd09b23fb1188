"""What release 0.2.1 (commit 189f251) made still works, with the same losses.

released/0.2.1.tar.xz holds its `megaplug new acme`, its `data pack` of the qwen35 plugin's sums.jsonl, the run below
stopped at step 2, and the metrics of the same run unbroken.
"""

import json
import tarfile
from pathlib import Path

import pytest

from core_hooks import verbs

HERE = Path(__file__).parent
RUN = """
    run acme_tiny --plugin acme/src/megaplug_acme/plugin.py dataset=parquet_blend dataset.packed_train_data_path=packed
    model.seq_length=128 model.vocab_size=384 tokenizer.vocab_size=384 model.hidden_size=16 model.num_layers=1
    model.moe_ffn_hidden_size=8 train.micro_batch_size=1 train.train_iters=4 dataset.num_workers=0
    speedups=[acme_no_gc,fused_loss] --out"""


def lines(file):
    rows = map(json.loads, file.read_text().splitlines())
    return [{name: value for name, value in row.items() if name not in ("seconds", "peak_memory_gib")} for row in rows]


@pytest.mark.parametrize("out", ["run", "new"])
def test_its_plugin_trains_on_its_data_and_its_run_resumes(megaplug, tmp_path, out):
    with tarfile.open(HERE / "released/0.2.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    before = json.loads((tmp_path / "run/manifest.json").read_text())
    arguments = {"words": [*RUN.split(), out], "directory": tmp_path, "packages": tmp_path / "acme/src"}
    megaplug.call(HERE / "authors/in_server.py", "command", **arguments)
    assert lines(tmp_path / out / "metrics.jsonl") == [
        pytest.approx(row, rel=1e-5) for row in lines(tmp_path / "whole.jsonl")
    ]
    after = json.loads((tmp_path / out / "manifest.json").read_text())
    assert before.keys() <= after.keys() and before["components"].keys() <= after["components"].keys()
    assert after["resumes"] == ([{"step": 2, "changes": {}}] if out == "run" else [])
    assert verbs.report([tmp_path / out])["runs"][0]["steps"] == 4
