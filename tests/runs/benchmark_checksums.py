"""What checksums add to saving and loading a checkpoint: `python tests/runs/benchmark_checksums.py [FOLDER]`.

It trains a widened toy on a CPU, with its checkpoints in FOLDER, and takes the times of Bridge's own timers.
"""

import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import megaplug_cpu
from core_hooks.runs import checksums

RUN = (
    *("qwen35_tiny_sft_thd_config", "model.hidden_size=1024", "model.ffn_hidden_size=8192", "model.seq_length=128"),
    *("train.global_batch_size=1", "scheduler.lr_decay_iters=9", "checkpoint.save_interval=1", "--keep", "1"),
)


def seconds(function):
    return statistics.median(timeit.repeat(function, number=1, repeat=5))


def main(out):
    for steps in (2, 3, 4, 5):
        command = [sys.executable, "-m", "core_hooks", "run", *RUN, f"train.train_iters={steps}", "--out", out]
        subprocess.run(command, check=True, capture_output=True)
    log, folder = Path(out, "bridge.log").read_text(), Path(out, "checkpoints/iter_0000005")
    save, load = (
        statistics.median(map(float, re.findall(rf"{timer}-checkpoint \.+: \(([\d.]+)", log))) / 1000
        for timer in ("save", "load")
    )
    megaplug_cpu.activate()
    from megatron.core.dist_checkpointing.validation import save_integrity_manifest

    hashing = seconds(lambda: checksums.compute(folder))
    save -= hashing  # the timer runs around it
    rows = {"checksums": hashing, "Core's verify_integrity": seconds(lambda: save_integrity_manifest(str(folder)))}
    (folder / checksums.CHECKSUMS).unlink()
    rows["CRCs, without checksums"] = seconds(lambda: checksums.find_damage(folder))
    size = sum(file.stat().st_size for file in folder.iterdir()) / 2**30
    print(f"{size:.2f} GiB: {save:.2f} s to save, {load:.2f} s to load")
    for name, taken in rows.items():
        print(f"{name}: {taken:.3f} s, {taken / save:.0%} of a save, {taken / load:.0%} of a load")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(f"{scratch}/run")
