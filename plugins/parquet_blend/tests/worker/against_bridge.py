"""Checks that need the real Bridge. Each `check_` function becomes a test in test_bridge.py."""

import json
import os
import random
import traceback
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.data.packing.parquet import GPTSFTPackedParquetDataset, write_packed_parquet
from megatron.bridge.data.samplers import build_pretraining_data_loader
from megatron.bridge.recipes.common import _sft_common
from megatron.bridge.training.config import runtime_config_update
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.core.datasets.helpers import build_blending_indices
from transformers import LlamaConfig

from core_hooks import MegaplugError
from megaplug_parquet_blend import pack
from megaplug_parquet_blend.blending.schedule import Schedule
from megaplug_parquet_blend.plugin import megaplug_dataset_sources

SOURCE = next(megaplug_dataset_sources())
SHAPE = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "architectures": ["LlamaForCausalLM"]}
EOS = 1
TOKENIZER_FOLDER = os.environ["TOKENIZER_FOLDER"]


def config(**fields):
    cfg = _sft_common()
    cfg.model = AutoBridge.from_hf_config(LlamaConfig(vocab_size=512, **SHAPE)).get_model_config()
    cfg.dataset, cfg.tokenizer.tokenizer_model = SOURCE.config(), TOKENIZER_FOLDER
    cfg.dataset.seq_length = cfg.model.seq_length = 128
    cfg.validation.eval_iters = 0
    for name, value in fields.items():
        setattr(cfg.dataset, name, value)
    return cfg


TOKENIZER = build_tokenizer(config().tokenizer)


def ours(multiple=1, **fields):
    cfg = config(**fields)
    cfg.dataset.offline_packing_specs.pad_seq_to_mult = cfg.dataset.global_batch_packing_pad_to_multiple_of = multiple
    SOURCE.configure(cfg)
    SOURCE.prepare(cfg)
    return cfg.dataset.build_datasets(DatasetBuildContext(0, 0, 0, TOKENIZER))[0]


def theirs(path, multiple=1, **options):
    options = {"max_seq_length": 128, "pad_to_max_length": True, "pad_seq_to_mult": multiple} | options
    return GPTSFTPackedParquetDataset(
        path, TOKENIZER, prompt_template="{input} {output}", label_key="output", truncation_field="input", **options
    )


def bridge_file(name, multiple=1):
    """The same random rows each time, with EOS in every position, padded as Bridge's packer pads them."""
    generator, rows = random.Random(0), []
    for _ in range(40):
        row = {"input_ids": [], "loss_mask": [], "seq_start_id": []}
        for length in generator.choices(range(2, 25), k=generator.randint(1, 5)):
            padding = -(length - 1) % multiple
            row["seq_start_id"].append(len(row["input_ids"]))
            row["input_ids"] += [generator.randrange(2, 250), *generator.choices([EOS, 7, 8], k=length - 1)]
            row["loss_mask"] += [*generator.choices([0, 1], k=length - 1), 0, *[0] * padding]
            row["input_ids"] += [EOS] * padding
        rows.append(row)
    write_packed_parquet(rows, name, row_group_size=7)
    return name


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert found[key].dtype == value.dtype and torch.equal(found[key], value), (key, found[key], value)
        else:
            assert found[key] == value, key


def assert_same_batches(mine, reference, size=1):
    assert len(mine) == len(reference)
    for first in range(0, len(mine) - size + 1, size):
        indices = range(first, first + size)
        expected = reference.collate_fn([reference[mine.order[index][1]] for index in indices])
        assert_same(mine.collate_fn([mine[index] for index in indices]), expected)


def check_batches_from_bridges_files_equal_bridges():
    for multiple, full, size in product((1, 4, 8), (True, False), (1, 3)):
        path = bridge_file(f"m{multiple}.parquet", multiple)
        mine = ours(multiple, packed_train_data_path=path, pad_to_max_length=full)
        assert_same_batches(mine, theirs(path, multiple, pad_to_max_length=full), size)


def check_aligning_at_read_time_equals_packing_aligned():
    mine = ours(4, packed_train_data_path=bridge_file("m1.parquet"))
    assert_same_batches(mine, theirs(bridge_file("m4.parquet", 4), 4))


def check_bridge_reads_our_files():
    records = [{"question": f"What is {n}?", "answer": "word " * (n % 9 + 1)} for n in range(60)]
    Path("raw.json").write_text(json.dumps(records))
    for multiple in (1, 4):
        pack("raw.json", tokenizer=TOKENIZER_FOLDER, seq_length=128, pad_multiple=multiple, out=f"ours{multiple}")
        assert_same_batches(
            ours(multiple, packed_train_data_path=f"ours{multiple}"), theirs(f"ours{multiple}", multiple)
        )


def check_a_negative_index_equals_bridges():
    path = bridge_file("m1.parquet")
    mine, reference = ours(packed_train_data_path=path), theirs(path)
    assert_same(mine.collate_fn([mine[-1]]), reference.collate_fn([reference[mine.order[39][1] - 40]]))


def check_unpacked_samples_equal_bridges():
    path = bridge_file("m1.parquet")
    for multiple, fold in product((1, 4), (False, True)):
        shared = {"enable_global_batch_packing": True, "fold_alignment_padding": fold}
        mine = ours(multiple, packed_train_data_path=path, **shared)
        reference = theirs(path, global_batch_packing_pad_to_multiple_of=multiple, **shared)
        expected = reference.collate_fn([reference[row] for row in range(40)])
        assert len(mine) == len(expected)
        for index in range(len(mine)):
            assert_same(*mine.collate_fn([mine[index]]), expected[mine.order[index][1]])


def check_the_schedule_equals_cores():
    for weights in ([3, 1], [1, 3], [1, 5, 2], [700, 3, 321]):  # Exact as floats, so ties fall alike.
        sources, numbers = np.zeros(5000, np.int16), np.zeros(5000, np.int64)
        build_blending_indices(sources, numbers, np.array(weights) / sum(weights), len(weights), 5000, False)
        schedule = Schedule(weights)
        assert [schedule[index] for index in range(5000)] == list(zip(sources, numbers, strict=True))


def check_ranks_workers_and_resumes_see_one_order():
    mine = ours(packed_train_data_blend=[[bridge_file("m1.parquet"), bridge_file("m4.parquet", 4)], [3, 1]])
    expected = [mine.collate_fn([mine[index]]) for index in range(40)]
    for consumed, workers, rank, ranks in [(0, 0, 0, 1), (0, 2, 1, 2), (12, 1, 3, 4)]:
        options = {"data_parallel_rank": rank, "data_parallel_size": ranks, "pin_memory": False}
        loader = build_pretraining_data_loader(
            mine, consumed, "single", 1, workers, True, collate_fn=mine.collate_fn, **options
        )
        wanted = expected[consumed + rank :: ranks]
        for found, batch in zip(islice(loader, len(wanted)), wanted, strict=True):
            assert_same(found, batch)


def check_the_pad_multiple_follows_the_layout():
    for tp, sp, cp, multiple in [
        (1, False, 1, 1),
        (4, False, 1, 1),
        (4, True, 1, 4),
        (1, False, 2, 4),
        (4, True, 2, 8),
    ]:
        cfg = config()
        model = cfg.model
        model.tensor_model_parallel_size, model.sequence_parallel, model.context_parallel_size = tp, sp, cp
        SOURCE.configure(cfg)
        specs = cfg.dataset.offline_packing_specs
        assert (specs.pad_seq_to_mult, specs.packed_sequence_size) == (multiple, 128)
        assert cp == 1 or (model.calculate_per_token_loss and not cfg.ddp.average_in_collective)


def check_configure_refuses():
    for section, name, value, message in [
        ("dataset", "dataloader_type", "batch", "blend's order"),
        ("train", "micro_batch_size", 2, "one row"),
        ("model", "context_parallel_size", 3, "multiple of 6"),
        ("dataset", "packed_train_data_blend", [["a", "b"], [1, 0]], "positive"),
    ]:
        cfg = config()
        setattr(getattr(cfg, section), name, value)
        with pytest.raises(MegaplugError, match=message):
            SOURCE.configure(cfg)


def check_every_row_format_resolves_and_saves_plainly():
    path = bridge_file("m1.parquet")
    conversations = sum(len(theirs(path)[row]["seq_boundaries"]) - 1 for row in range(40))
    for fields in ({}, {"enable_offline_packing": False}, {"enable_global_batch_packing": True}):
        cfg = config(packed_train_data_path=path, **fields)
        if "enable_global_batch_packing" in fields:
            cfg.model.max_seqlen_per_dp_cp_rank = 128
        SOURCE.configure(cfg)
        runtime_config_update(cfg)
        SOURCE.prepare(cfg)
        assert cfg.dataset.epoch_size(cfg) == (conversations if fields else 40)
        assert json.loads(json.dumps(cfg.to_dict()["dataset"]))["packed_train_data_path"] == path


def check_the_provider_works_without_the_host():
    data = config(packed_train_data_path=bridge_file("m1.parquet"), validation_proportion=0.1).dataset
    train, valid, test = data.build_datasets(DatasetBuildContext(8, 0, 0, TOKENIZER))
    assert (len(train), len(valid), test) == (36, 4, None)


def outcome(check):
    try:
        return check()
    except BaseException:  # noqa: BLE001 (pytest's failures are not Exceptions)
        return traceback.format_exc()


def run_all(folder):
    os.chdir(folder)
    return {name[6:]: outcome(check) for name, check in globals().items() if name.startswith("check_")}
