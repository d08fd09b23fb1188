"""Time each job with and without the speedups, on one GPU of 80 GB, from the same random weights and data.

    python speed.py CONVERSATIONS TOKENIZER --out DIR [--jobs 9b nano-sft] [--steps 10] [--no-stock] [--graphs]

It prints a Markdown table, and writes DIR/results.json beside the run folders.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from in_turn import Command, in_turn
from jobs import JOBS

from core_hooks import this_machine

HERE = Path(__file__).parent
WARM_UP = 3
DISTURBANCES = ("busy_core", "heavy_rank")
"""Each is a callback, and a run with graphs."""
PLUGINS = ("stage", "families", "busy_core", "expert_load")
HEADINGS = (
    "Job|Tokens/s a GPU|Without graphs|With graphs|And a busy core|And 1.5 times the load|In capped memory|Baseline|"
    "Times the baseline|Slowest step|Peak GiB|Estimate|Baseline's peak|Loss gap"
)


def long_samples(length: int, options: argparse.Namespace) -> Path:
    """Write the same tokens and masks as one sample of that length a row, and return the file."""
    packs = options.out / "packs"
    if not packs.exists():
        words = ["data", "pack", options.data, "--tokenizer", options.tokenizer, "--seq-length", "8192", "--out", packs]
        subprocess.run([sys.executable, "-m", "core_hooks", *words], check=True, stdout=sys.stderr)
    path = options.out / f"long-{length}.parquet"
    if not path.exists():
        table = pyarrow.dataset.dataset(list(packs.glob("*.parquet"))).head(128, columns=["input_ids", "loss_mask"])
        columns = {name: np.concatenate(table[name].to_pylist()) for name in table.column_names}
        count = len(columns["input_ids"]) // length
        rows = {name: list(values[: count * length].reshape(count, length)) for name, values in columns.items()}
        pyarrow.parquet.write_table(pa.table(rows | {"seq_start_id": [[0]] * count}), path)
    return path


def command(name: str, side: str, options: argparse.Namespace) -> Command:
    job = JOBS[name]
    by_side = dict.fromkeys(("graphs", *DISTURBANCES), f"speedups=[auto,cuda_graphs] {job.for_graphs}")
    by_side |= {"eager": f"speedups=-cuda_graphs {job.for_graphs}", "stock": f"speedups=none {job.for_stock}"}
    by_side["capped"] = f"speedups={job.speedups} {job.for_capped}"
    words = [*job.words.split(), *by_side.get(side, f"speedups={job.speedups}").split()]
    texts = {"tokenizer.tokenizer_model": options.tokenizer}
    if job.sample:
        texts["dataset.packed_train_data_path"] = long_samples(job.sample, options)
    elif "dataset=mock" not in words:
        texts["dataset.raw_train_data_path"] = options.data
    if "_peft_" in words[0]:
        texts["checkpoint.pretrained_checkpoint"] = options.out / "base"
    words += [f"{key}={json.dumps(str(text))}" for key, text in texts.items()]
    words += [f"train.train_iters={options.steps}", "scheduler.lr_warmup_iters=2", "validation.eval_iters=0"]
    words += ["checkpoint.save=null", "--out", str(options.out / f"{name}-{side}")]
    words += [f"--plugin={HERE / name}.py" for name in PLUGINS]
    if side in DISTURBANCES:
        words.append(f"callbacks=[{side}]")
    return Command(["run", *words], job.ranks, job.cap_gib if side == "capped" else None)


def measure(folder: Path, sharers: int) -> dict[str, Any]:
    manifest = json.loads((folder / "manifest.json").read_text())
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = [step for step in steps if step["step"]]
    seconds = [step["seconds"] for step in steps[WARM_UP:]]
    return {
        "tokens_per_second": statistics.median(step["tokens"] / step["seconds"] for step in steps[WARM_UP:]) / sharers,
        "slowest": max(seconds) / statistics.median(seconds),
        "peak_gib": manifest["peak_memory_gib"],
        "estimate_gib": (manifest["estimated_memory_gib"] or {}).get("total"),
        "seconds": [step["seconds"] for step in steps],
        "losses": [step["loss"] for step in steps],
        "kernels": manifest["kernels"],
    }


def table_row(name: str, sides: dict[str, Any]) -> str:
    job = JOBS[name]
    fast = sides["fast"]
    baseline = sides.get("stock")
    others = [side["losses"] for side in sides.values() if side is not fast]
    gaps = [abs(ours / theirs - 1) for losses in others for ours, theirs in zip(fast["losses"], losses, strict=True)]
    other_runs = map(sides.get, ("eager", "graphs", *DISTURBANCES, "capped"))
    cells = [
        job.title + (", one rank" if job.ranks > 1 else ""),
        f"{fast['tokens_per_second']:,.0f}",
        *(run and f"{run['tokens_per_second']:,.0f}" for run in other_runs),
        baseline and f"{baseline['tokens_per_second']:,.0f}",
        baseline and f"{fast['tokens_per_second'] / baseline['tokens_per_second']:.2f}",
        f"{fast['slowest']:.2f}",
        f"{fast['peak_gib']:.1f}",
        fast["estimate_gib"] and f"{fast['estimate_gib']:.1f}",
        baseline and f"{baseline['peak_gib']:.1f}",
        # A mirrored rank's loss means nothing, so it is not compared.
        gaps and job.ranks == 1 and f"{max(gaps):.2%}",
    ]
    return "|".join(cell or "" for cell in cells)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="CONVERSATIONS", help="a file that `megaplug data pack` reads")
    parser.add_argument("tokenizer", metavar="TOKENIZER", help="a folder or a Hugging Face name")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="by default all")
    parser.add_argument("--steps", type=int, default=10, help=f"of each run; the first {WARM_UP} are not timed")
    parser.add_argument("--no-stock", action="store_true", help="skip the runs without speedups, which take longest")
    parser.add_argument("--graphs", action="store_true", help="also run without cuda_graphs, with them, and disturbed")
    options = parser.parse_args()
    if not (this_machine().hardware.is_gpu and this_machine().has("transformer-engine")):
        parser.error("this needs an NVIDIA GPU with 80 GB, and `megaplug setup`")
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be above {WARM_UP}")
    if options.out.exists():
        parser.error(f"{options.out} exists; give --out a new folder")
    return options


def sides_of(name: str, options: argparse.Namespace) -> list[str]:
    has_baseline = JOBS[name].for_stock is not None and not options.no_stock
    has_graphs = JOBS[name].for_graphs is not None and options.graphs
    is_run = {
        "fast": True,
        "eager": has_graphs,
        "graphs": has_graphs,
        "busy_core": has_graphs,
        "heavy_rank": has_graphs and JOBS[name].ranks > 1,
        "capped": JOBS[name].cap_gib,
        "stock": has_baseline,
    }
    return [side for side in is_run if is_run[side]]


def main() -> int:
    options = arguments()
    (options.out / "base").mkdir(parents=True)
    # Bridge refuses LoRA without a base checkpoint, so this folder poses as one.
    (options.out / "base/latest_checkpointed_iteration.txt").write_text("1")
    runs = [(name, side) for name in options.jobs for side in sides_of(name, options)]
    results: dict[str, dict[str, Any]] = {name: {} for name in options.jobs}
    for (name, side), status in zip(runs, in_turn([command(*run, options) for run in runs]), strict=True):
        if not status:
            results[name][side] = measure(options.out / f"{name}-{side}", JOBS[name].sharers)
            (options.out / "results.json").write_text(json.dumps(results, indent=1))
    rows = [table_row(name, sides) for name, sides in results.items() if "fast" in sides]
    for row in [HEADINGS, "|".join("---" for _ in HEADINGS.split("|")), *rows]:
        print("|", row.replace("|", " | "), "|")
    if failed := [f"{name} ({side})" for name, side in runs if side not in results[name]]:
        print(f"These runs failed; each has a log in {options.out}: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
