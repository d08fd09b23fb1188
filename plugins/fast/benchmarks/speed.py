"""Stock Megatron-Bridge beside megaplug's speedups, on one GPU, from the same weights and data.

    python speed.py PACKS TOKENIZER --out DIR [--cases 2b moe nano long] [--steps 50]

PACKS holds rows of 8,192 tokens. Every step takes 65,536 token slots. The stock run has every fusion that Bridge
offers; after its timed steps it takes on the speedups one at a time, which gives each one's share.
The 2B also runs on rows joined in pairs, as `fast16k`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from ladder import STEPS_A_RUNG

from core_hooks.runs.metrics import read_metrics
from core_hooks.stack.probe import this_machine

HERE = Path(__file__).parent
SLOTS, LONG, WARM_UP, MOST_RUNGS = 65536, 32768, 3, 8
QWEN = "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config"
CASES = {
    "2b": QWEN,
    "moe": f"{QWEN} model=qwen35_35b_a3b_slice",
    "nano": """nemotron_3_nano_sft_8gpu_h100_bf16_config model=nemotron_3_nano_slice -tp 1 -ep 1 dispatcher=auto
        model.sequence_parallel=false model.moe_flex_dispatcher_num_sms=null model.seq_length=8192
        train.global_batch_size=8 model.cross_entropy_fusion_impl=te model.moe_router_fusion=true
        optimizer.lr=2e-5 train.manual_gc=true""",
    "long": f"""{QWEN} model.seq_length={LONG} train.global_batch_size=2
        model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1""",
}


def join_into_long_samples(packs, path):
    """The same tokens and masks, as one sample a row."""
    table = pyarrow.dataset.dataset(packs).head(64, columns=["input_ids", "loss_mask"])
    columns = {name: np.concatenate(table[name].to_pylist()) for name in table.column_names}
    count = len(columns["input_ids"]) // LONG
    rows = {name: list(values[: count * LONG].reshape(count, LONG)) for name, values in columns.items()}
    pyarrow.parquet.write_table(pa.table(rows | {"seq_start_id": [[0]] * count}), path)
    return path


def join_pairs(packs, path):
    """The same samples, in rows of twice the length."""
    rows = pyarrow.dataset.dataset(packs).head(256, columns=["input_ids", "loss_mask", "seq_start_id"]).to_pylist()
    for first, second in zip(rows[::2], rows[1::2], strict=False):
        second["seq_start_id"] = [start + len(first["input_ids"]) for start in second["seq_start_id"]]
        first.update({name: first[name] + second[name] for name in first})
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows[::2]), path)
    return path


def sides(case):
    return ("fast", "stock", "fast16k") if case == "2b" else ("fast", "stock")


def start(case, side, steps, options):
    """A run that has imported Bridge and waits for its turn."""
    rungs, packs, words = MOST_RUNGS * (side == "stock"), options.packs, CASES[case].split()
    if case == "long":
        rungs, packs = 0, join_into_long_samples(packs, options.out / f"long-{side}.parquet")
    if side == "fast16k":
        steps, packs = min(steps, 20), join_pairs(packs, options.out / "pairs.parquet")
        words += ["model.seq_length=16384", "train.global_batch_size=4"]
    words += [
        f"dataset.packed_train_data_path={json.dumps(str(packs))}",
        f"tokenizer.tokenizer_model={json.dumps(options.tokenizer)}",
        f"train.train_iters={steps + rungs * STEPS_A_RUNG}",
        f"scheduler.lr_decay_iters={steps}",
        f"scheduler.lr_warmup_iters={steps // 5}",
        "checkpoint.save=null",
        *(["speedups=auto"] if side != "stock" else ["speedups=[ladder]", "--plugin", HERE / "ladder.py"]),
        *("--out", options.out / f"{case}-{side}"),
    ]
    variables = {"RANK": "0", "WORLD_SIZE": "1", "LADDER_AFTER": str(steps), "LADDER_OUT": str(options.out / case)}
    command = [sys.executable, HERE / "in_turn.py", "run", *map(str, words)]
    return subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def summarise(case, steps, out):
    metrics, result = {}, {}
    for side in sides(case):
        folder = out / f"{case}-{side}"
        manifest = json.loads((folder / "manifest.json").read_text())
        metrics[side] = read_metrics(folder / "metrics.jsonl")
        seconds = [row["seconds"] for row in metrics[side][WARM_UP:steps]]
        result[side] = {
            "step": (step := statistics.median(seconds)),
            "early": statistics.median(seconds[:4]),
            "slowest": max(seconds) / step,
            "peak": manifest["peak_memory_gib"],
            "estimate": manifest["estimated_memory_gib"]["total"],
            "losses": [metrics[side][:steps][index]["loss"] for index in (0, -1)],
            "kernels": manifest["kernels"],
        }
    pairs = zip(metrics["stock"][:steps], metrics["fast"], strict=True)
    result["loss_gap"] = max(abs(fast["loss"] / stock["loss"] - 1) for stock, fast in pairs)
    result["shares"] = {}
    if (ladder := out / f"{case}.json").exists():
        climbed = json.loads(ladder.read_text())
        result["stock"]["peak"] = climbed["stock_peak_gib"]
        for index, name in enumerate(climbed["rungs"]):
            rung = metrics["stock"][steps + index * STEPS_A_RUNG :][1:STEPS_A_RUNG]  # the first step compiles
            result["shares"][name] = statistics.median(row["seconds"] for row in rung)
    return result | {"hardware": manifest["hardware"]}


def show(case, result):
    stock = result["stock"]
    print(f"\n{case} on {result['hardware']}: the losses of stock and fast differ by at most {result['loss_gap']:.2%}")
    for side in sides(case):
        each = result[side]
        print(
            f"  {side:7} {SLOTS / each['step']:7,.0f} tokens/s, {stock['step'] / each['step']:.2f} times stock, "
            f"step {each['step']:.3f} s (slowest "
            f"{each['slowest']:.2f}x), peak {each['peak']:.1f} GiB (estimate {each['estimate']:.1f}), "
            f"loss {each['losses'][0]:.3f} to {each['losses'][1]:.3f}"
        )
        print("        ran:", "; ".join(kernel for ran in each["kernels"].values() for kernel in ran))
    early, fast = stock["early"], result["fast"]["step"]  # stock's experts slow down as a run goes on
    print(f"  stock's first timed steps take {early:.3f} s; fast is {early / fast:.2f} times that speed")
    before = stock["step"]
    for name, step in result["shares"].items():
        print(f"  + {name:16} {step:.3f} s ({(step - before) * 1000:+.0f} ms)")
        before = step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packs", help="Parquet rows of 8,192 tokens, as from `megaplug data pack`")
    parser.add_argument("tokenizer", help="the folder or Hugging Face name of the packs' tokenizer")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="by default all")
    parser.add_argument("--steps", type=int, default=50, help="of each run, by default 50; at most 6 for `long`")
    options = parser.parse_args()
    if not (this_machine().hardware.is_gpu and this_machine().has("transformer-engine")):
        parser.error("this needs an NVIDIA GPU with 80 GB, and `megaplug setup`")
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be above {WARM_UP}")
    if options.out.exists():
        parser.error(f"{options.out} exists; give --out a new folder")
    options.out.mkdir(parents=True)
    steps = {case: min(options.steps, 6) if case == "long" else options.steps for case in options.cases}
    runs = {case: [start(case, side, steps[case], options) for side in sides(case)] for case in steps}
    for pair in runs.values():
        for run in pair:
            run.stdout.readline()  # nothing is timed while another run is still importing
    results = {}
    for case, pair in runs.items():
        for run in pair:
            run.communicate(b"" if any(each.returncode for each in pair) else b"go\n")
        if not any(run.returncode for run in pair):
            results[case] = summarise(case, steps[case], options.out)
            show(case, results[case])
            sys.stdout.flush()
            (options.out / "results.json").write_text(json.dumps(results, indent=1))
    return 0 if len(results) == len(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
