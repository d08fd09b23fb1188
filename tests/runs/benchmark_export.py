"""The peak memory of `megaplug export` at several depths of one model, on a CPU.

    python tests/runs/benchmark_export.py [--layers 4 16] [--against CHECKOUT]

The model is a Qwen3.5 with experts in its released layout, in FP32, beside a stand-in for a vision tower that grows
with it. CHECKOUT is another commit of this repository: its export is measured too, and must write the same tensors.
Training the deepest model takes about four times its size in memory.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from megaplug_qwen35.sizes import SAMPLE, SIZES

WIDE = {"hidden_size": 512, "num_experts": 32, "moe_intermediate_size": 512, "mtp_num_hidden_layers": 0}
ONE_STEP = ("train.train_iters=1", "train.global_batch_size=1", "model.seq_length=128", "checkpoint.save_optim=false")


def save_base(layers, folder):
    fields = SIZES["qwen35_tiny_moe"].fields | WIDE | {"num_hidden_layers": layers, "dtype": "float32"}
    text = transformers.Qwen3_5MoeTextConfig(**fields)
    state = transformers.AutoModelForCausalLM.from_config(text).state_dict()
    weights = {name.replace("model.", "model.language_model.", 1): each for name, each in state.items()}
    weights |= {f"model.visual.blocks.{number}.weight": torch.randn(2048, 2048) for number in range(layers)}
    shutil.copytree(SAMPLE / "tokenizer", folder)
    architectures = ["Qwen3_5MoeForConditionalGeneration"]
    transformers.Qwen3_5MoeConfig(text_config=text.to_dict(), architectures=architectures).save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return sum(each.nbytes for each in weights.values()) / 2**30


def megaplug(*words, checkout=None):
    """The largest resident memory of any of the command's processes in GiB, and its seconds."""
    paths = [checkout, *checkout.glob("plugins/*/src")] if checkout else []
    environment = os.environ | ({"PYTHONPATH": os.pathsep.join(map(str, paths))} if paths else {})
    # From a small process, since a child's peak starts at its parent's size.
    waiting = "import os, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2); import resource as r; "
    waiting += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command, began = [sys.executable, "-c", waiting, sys.executable, "-Pm", "core_hooks", *words], time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return int(done.stdout) / 2**20, time.monotonic() - began


def are_equal(first, second):
    def places(folder):
        opened = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
        return {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - it is no dict

    ours, theirs = places(first), places(second)
    return ours.keys() == theirs.keys() and all(
        torch.equal(ours[name].get_tensor(name), theirs[name].get_tensor(name)) for name in ours
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--shard-gib", default="0.25")
    parser.add_argument("--against", type=Path)
    arguments = parser.parse_args()
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as name:
            base = Path(name, "base")
            size = save_base(layers, base)
            for recipe in ("hf_sft_config", "hf_peft_config"):
                run, data = Path(name, recipe), f"dataset.raw_train_data_path={SAMPLE / 'sums.jsonl'}"
                megaplug(
                    "run", recipe, f"hf_model={base}", data, *ONE_STEP, "scheduler.lr_warmup_iters=0", "--out", run
                )
                peak, seconds = megaplug("export", run, "--out", run / "model", "--shard-gib", arguments.shard_gib)
                line = f"{layers} layers, {size:.2f} GiB, {recipe}: {peak:.2f} GiB in {seconds:.0f} s"
                if arguments.against:
                    words = ("export", run, "--out", run / "other")
                    peak, seconds = megaplug(*words, checkout=arguments.against.resolve())
                    same = "the same" if are_equal(run / "model", run / "other") else "OTHER"
                    line += f"; against {peak:.2f} GiB in {seconds:.0f} s, with {same} tensors"
                print(line, flush=True)
                shutil.rmtree(run)


if __name__ == "__main__":
    main()
