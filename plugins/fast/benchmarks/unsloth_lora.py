"""Time a LoRA job in Unsloth: BF16 or QLoRA, rank 32 on every projection, packed rows.

    megaplug data pack CONVERSATIONS --tokenizer TOKENIZER --seq-length 4096 --out PACKS
    python unsloth_lora.py Qwen/Qwen3-8B PACKS [--rows 8] [--row 4096] [--recompute] [--four-bits]

Run it in an environment of Unsloth's own. It gets megaplug's tokens and masks, and fills its rows itself.

Unsloth gives each expert its own adapter. For Qwen3-30B-A3B their FP32 states would take 19 GiB beside 57 GiB of
weights, so add `--recompute --optimizer adamw_8bit`. Also set UNSLOTH_BLOCK_COMPILE=0, since the trial passes of its
compiled blocks run out of memory.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

# Unsloth must come first, because it patches the libraries below as they load.
import unsloth  # isort: skip

import datasets
import pyarrow.dataset
import torch
import transformers
import trl

WARM_UP = 3
NO_LOSS = -100
ADAPTED = [f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down")]
ADAPTED += [f"in_proj_{name}" for name in ("qkv", "z", "a", "b")]


class Timer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def samples(packs: Path, tokens: int) -> Iterator[dict[str, list[int]]]:
    """A pack's mask says whether the next token is supervised, and a label belongs to the token itself."""
    for row in pyarrow.dataset.dataset(sorted(packs.glob("*.parquet"))).to_table().to_pylist():
        if tokens < 0:
            return
        tokens -= len(row["input_ids"])
        for start, end in pairwise([*row["seq_start_id"], len(row["input_ids"])]):
            ids = row["input_ids"][start:end]
            supervised = [0, *row["loss_mask"][start : end - 1]]
            labels = [token if counts else NO_LOSS for token, counts in zip(ids, supervised, strict=True)]
            yield {"input_ids": ids, "labels": labels}


def adapted_model(options: argparse.Namespace) -> tuple[Any, Any]:
    bits = {"load_in_16bit": not options.four_bits, "load_in_4bit": options.four_bits}
    loading = {"dtype": torch.bfloat16, "text_only": True, **bits}
    keeping = {"use_gradient_checkpointing": options.recompute}
    # This class takes Unsloth's own layers where it has them, and otherwise hands over to `FastModel`.
    loader = unsloth.FastLanguageModel
    model, tokenizer = loader.from_pretrained(options.model, max_seq_length=options.row, **loading, **keeping)
    adapters = {"target_modules": ADAPTED, "r": 32, "lora_alpha": 32, "lora_dropout": 0.0}
    return loader.get_peft_model(model, **adapters, **keeping), tokenizer


def measure(options: argparse.Namespace) -> str:
    rows, row_length, steps = options.rows, options.row, options.steps
    model, tokenizer = adapted_model(options)
    timer = Timer()
    data = datasets.Dataset.from_list(list(samples(options.packs, (rows * steps + 1) * row_length)))
    batch = {"per_device_train_batch_size": options.rows_at_once, "max_length": row_length, "packing": True}
    batch["gradient_accumulation_steps"] = rows // options.rows_at_once
    update = {"bf16": True, "gradient_checkpointing": options.recompute, "loss_type": "nll", "optim": options.optimizer}
    quiet = {"save_strategy": "no", "report_to": "none", "dataset_num_proc": 1}
    with tempfile.TemporaryDirectory() as out:
        settings = trl.SFTConfig(output_dir=out, max_steps=steps, learning_rate=1e-4, **batch, **update, **quiet)
        trainer = trl.SFTTrainer(
            model=model, processing_class=tokenizer, train_dataset=data, args=settings, callbacks=[timer]
        )
        if "packed_seq_lengths" not in trainer.data_collator([trainer.train_dataset[0]]):
            raise SystemExit("Unsloth did not pack the samples, so this would be another job. Try a newer release.")
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
    tokens = rows * statistics.mean(len(row["input_ids"]) for row in trainer.train_dataset)
    seconds = [end - start for start, end in pairwise(timer.ends[WARM_UP - 1 :])]
    peak = torch.cuda.max_memory_allocated() / 2**30
    listed = " ".join(f"{each:.2f}" for each in seconds)
    return f"{tokens / statistics.median(seconds):,.0f} tokens/s, peak {peak:.1f} GiB; seconds a step: {listed}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face name")
    parser.add_argument("packs", metavar="PACKS", type=Path, help="a folder that `megaplug data pack` wrote")
    parser.add_argument("--rows", type=int, default=8, help="in a step")
    parser.add_argument("--rows-at-once", type=int, default=1, help="in a micro-batch")
    parser.add_argument("--row", type=int, default=4096, help="the tokens in a row")
    parser.add_argument("--steps", type=int, default=10, help=f"the first {WARM_UP} are not timed")
    parser.add_argument("--recompute", action="store_true", help="turn gradient checkpointing on")
    parser.add_argument("--four-bits", action="store_true", help="hold the frozen weights in bitsandbytes' NF4")
    parser.add_argument("--optimizer", default="adamw_torch_fused", help="by transformers' name for it")
    print(measure(parser.parse_args()))
