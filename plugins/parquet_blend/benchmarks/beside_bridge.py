"""Time packing and reading beside Bridge's own code, on GSM8K and on ten copies of it.

python beside_bridge.py GSM8K_TRAIN.jsonl.gz [--tokenizer NAME] [--scales 1 10]
"""

import argparse
import gzip
import json
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import psutil
from measure import in_child

from megaplug_parquet_blend import pack
from megaplug_parquet_blend.cache import Cache
from megaplug_parquet_blend.chat.tokenizer import load_tokenizer
from megaplug_parquet_blend.packing.workers import all_cores

LENGTH = 4096


def write_chats(source, path, copies):
    records = [json.loads(line) for line in gzip.decompress(source.read_bytes()).splitlines()]
    with path.open("w") as file:
        for record in records * copies:
            turns = [("user", record["question"]), ("assistant", record["answer"])]
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)


def bridge_tokenizer(name):
    if not shutil.which("nvidia-smi"):
        import megaplug_cpu

        megaplug_cpu.activate()
    import megatron.bridge.data.builders.gpt_sft  # noqa: F401 (so that no timing includes the import)
    from megatron.bridge.training.tokenizers.config import TokenizerConfig
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    return build_tokenizer(TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=name))


def bridge_pack(chats, out, tokenizer, workers):
    from megatron.bridge.data.builders.gpt_sft import build_gpt_sft_split
    from megatron.bridge.data.packing.offline import prepare_gpt_sft_packed_data
    from torch import multiprocessing

    # With torch's default, Bridge's workers run out of file descriptors and the pack hangs.
    multiprocessing.set_sharing_strategy("file_system")
    options = {"dataset_kwargs": {"chat": True}, "num_tokenizer_workers": workers}
    prepare_gpt_sft_packed_data(
        chats, out, None, LENGTH, tokenizer, LENGTH, dataset_builder=build_gpt_sft_split, **options
    )


def rows_per_second(dataset, indices):
    started = time.perf_counter()
    for index in indices:
        dataset.collate_fn([dataset[index]])
    return len(indices) / (time.perf_counter() - started)


def compare_reading(path, tokenizer):
    import torch
    from megatron.bridge.data.base import DatasetBuildContext
    from megatron.bridge.data.builders.gpt_sft import build_gpt_sft_split

    from megaplug_parquet_blend.store.source import open_source
    from megaplug_parquet_blend.training.provider import ParquetBlendConfig

    started = time.perf_counter()
    open_source(path, Cache.at())
    indexing = time.perf_counter() - started
    config = ParquetBlendConfig(seq_length=LENGTH, packed_train_data_path=str(path))
    ours = config.build_datasets(DatasetBuildContext(20_000, 0, 0, tokenizer))[0]
    sizes = {"seq_length": LENGTH, "packed_sequence_size": LENGTH, "pad_seq_to_mult": 1}
    theirs = build_gpt_sft_split(
        path, tokenizer=tokenizer, memmap_workers=1, seed=0, dataset_kwargs={"pad_to_max_length": True}, **sizes
    )
    for index in range(20):
        found, expected = ours.collate_fn([ours[index]]), theirs.collate_fn([theirs[ours.order[index][1]]])
        assert all(torch.equal(found[key], value) for key, value in expected.items() if torch.is_tensor(value))
    slow = rows_per_second(theirs, random.Random(0).sample(range(len(theirs)), 200))
    fast = rows_per_second(ours, range(20_000))
    return f"{fast:,.0f} rows/s against {slow:,.1f}, {fast / slow:.0f} times; indexing once {indexing:.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, cores, ours = Path(name), all_cores(), {}
        os.environ["XDG_CACHE_HOME"] = name
        print(f"{cores} cores, load {psutil.getloadavg()[0]:.1f}")
        print(f"resolving the tokenizer once: {in_child(load_tokenizer, args.tokenizer, Cache.at())}")
        for scale in args.scales:
            in_child(write_chats, args.gsm8k, folder / f"{scale}.jsonl", scale)
            options = {"tokenizer": args.tokenizer, "seq_length": LENGTH, "out": folder / f"ours{scale}"}
            ours[scale] = in_child(pack, folder / f"{scale}.jsonl", progress=False, **options)
        tokenizer = bridge_tokenizer(args.tokenizer)
        for scale in args.scales:
            print(f"x{scale} pack, ours: {ours[scale]}, {ours[scale].result.efficiency:.2%} full")
            for label, workers in (("its default", -1), (f"{cores} workers", cores)):
                theirs = in_child(
                    bridge_pack, folder / f"{scale}.jsonl", folder / f"{scale}.parquet", tokenizer, workers
                )
                ratio = theirs.seconds / ours[scale].seconds
                print(f"x{scale} pack, Bridge with {label}: {theirs}; ours is {ratio:.1f} times as fast")
            for label, path in (("Bridge's", f"{scale}.parquet"), ("our", f"ours{scale}")):
                print(f"x{scale} read {label} file: {compare_reading(folder / path, tokenizer)}", flush=True)


if __name__ == "__main__":
    main()
