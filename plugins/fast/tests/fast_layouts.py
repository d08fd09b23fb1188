"""The parallel layouts that the speedups are held to, on CPU ranks and on GPUs, and probed steps of each."""

import random
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch

HERE = Path(__file__).parent
FULL_RECOMPUTE = "model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1"
SP = "model.sequence_parallel=true"
UNPACKED = "dataset=mock model.calculate_per_token_loss=false train.micro_batch_size=2"
SCHEDULED = """dataset.enable_offline_packing=false dataset.enable_global_batch_packing=true
    model.sequence_packing_scheduler=dp_balanced model.max_seqlen_per_dp_cp_rank={row}"""
MERGED = "model.max_seqlen_per_dp_cp_rank={rows}"
ON_LATENTS = "peft.target_modules=[linear_fc1,linear_fc2,fc1_latent_proj,fc2_latent_proj]"
REAL_HEADS = "model.mamba_num_heads=64 model.mamba_head_dim=64 model.mamba_state_dim=128 model.mamba_chunk_size=128"


class Layout(NamedTuple):
    model: str
    ranks: int
    batch: int
    words: str
    skewed: bool = False
    skewed_step: int | None = None
    """Only this step has the skewed routing."""
    long_step: int | None = None
    """In this step, no sample counts as short."""


ALONE = {
    "TP": Layout("dense", 2, 1, "-tp 2"),
    "SP": Layout("moe", 2, 1, f"-tp 2 {SP}"),
    "CP": Layout("moe", 2, 1, "-cp 2"),
    "EP, with an empty expert and an empty rank": Layout("moe", 2, 2, "-ep 2", skewed=True),
    "PP": Layout("nano", 2, 2, "-pp 2"),
    "DP": Layout("dense", 2, 2, "ddp.overlap_grad_reduce=true"),
}
RECIPES = {
    "35B LoRA": Layout("moe", 2, 4, f"-ep 2 {MERGED}"),
    "35B SFT": Layout("moe", 8, 4, f"-tp 2 -pp 2 -cp 2 -ep 4 {SP} {FULL_RECOMPUTE} {SCHEDULED}"),
    "Nano SFT": Layout("nano", 4, 2, f"-tp 4 -ep 4 {SP} {MERGED}", skewed=True),
    "Nano pretraining": Layout(
        "nano",
        4,
        2,
        f"-tp 4 -ep 4 {SP} {UNPACKED} model.recompute_granularity=selective model.recompute_modules=[moe,layernorm]",
    ),
}
FAMILIES = {
    "Qwen3, with a tied head": Layout("toy_qwen3", 4, 2, f"-tp 2 -pp 2 {SP} {FULL_RECOMPUTE}"),
    "Qwen2, with biases and a window": Layout("toy_qwen2", 2, 2, f"-cp 2 {MERGED}"),
    "Qwen3-MoE": Layout("toy_qwen3_moe", 1, 2, f"{MERGED} {FULL_RECOMPUTE}"),
    "Gemma 3": Layout("toy_gemma3_text", 2, 1, f"-tp 2 {SP} {FULL_RECOMPUTE}"),
    "gpt-oss": Layout("toy_gpt_oss", 2, 2, f"-tp 2 -ep 2 {SP} {MERGED}"),
    "DeepSeek-V3": Layout("toy_deepseek_v3", 2, 2, "-ep 2"),
}
"""These are `GPTModel`s, whose layers have two branches."""

_DENSE_GPT = {"fused_attention", "fused_mlp"}
LAYERS = {
    **dict.fromkeys(["toy_llama", "toy_qwen2", "toy_qwen3", "toy_gemma3_text"], _DENSE_GPT),
    **dict.fromkeys(["toy_qwen3_moe", "toy_gpt_oss"], frozenset({"fused_attention", "fused_experts"})),
    "toy_glm45": {*_DENSE_GPT, "fused_experts"},
    "toy_deepseek_v3": {"fused_mlp", "fused_experts"},
    "dense": {"fused_gdn", "fused_attention", "fused_mlp"},
    "moe": {"fused_gdn", "fused_attention", "fused_experts"},
    **dict.fromkeys(["nano", "super"], frozenset({"fused_mamba", "fused_attention", "fused_experts"})),
}


def write_inputs(folder, row, *, alike=False):
    """Rows with an empty end and samples of odd lengths, and a checkpoint's name for LoRA to insist on.

    With `alike`, each sample begins with part of one of two prefixes. Both start with the padding's token id.
    """
    generator, rows = random.Random(0), []
    openings = [
        [0, 0, *random.Random(1).choices(range(380), k=row)],
        [0, 0, 5, *random.Random(2).choices(range(380), k=row)],
    ]
    for _ in range(16):
        ids, mask, starts, free = [], [], [], row
        while free >= (length := generator.randint(3, row // 3)) + 8:
            starts.append(len(ids))
            ids += [generator.randrange(380) for _ in range(length)]
            if alike:
                common = generator.randint(length // 2, length)
                ids[starts[-1] : starts[-1] + common] = generator.choice(openings)[:common]
            mask += [0] * (length // 3) + [1] * (length - length // 3 - 1) + [0]
            free -= length + 8
        rows.append({"input_ids": ids, "loss_mask": mask, "seq_start_id": starts})
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "base").mkdir()
    (folder / "base/latest_checkpointed_iteration.txt").write_text("1")


def probed_steps(count, megaplug, folder, row, recipe, layout, speedups, *more):
    """Each step's records, one a rank, and the run's manifest. `folder` has the inputs."""
    words = [f"model={layout.model}", f"model.seq_length={row}", f"train.global_batch_size={layout.batch}"]
    words += [*layout.words.format(row=row, rows=2 * row).split(), "--nproc", str(layout.ranks), "checkpoint.save=null"]
    if "dataset=mock" not in words:
        words.append(f"dataset.packed_train_data_path={folder}/rows.parquet")
    if recipe == "lora":
        words.append(f"checkpoint.pretrained_checkpoint={folder}/base")
    if "fused_gdn" in LAYERS[layout.model] and "attention.gdn" not in layout.words:
        words.append("attention.gdn=reference")  # the others need heads of 128, and minutes to compile
    out = folder / f"run{len(list(folder.iterdir()))}"
    skewed_steps = [step for step in range(count) if layout.skewed or step == layout.skewed_step]
    variables = {"PROBE_OUT": str(out), "PROBE_SKEWED": " ".join(map(str, skewed_steps))}
    if layout.long_step is not None:
        variables["PROBE_LONG"] = str(layout.long_step)
    words += [f"train.train_iters={count}", f"speedups={speedups}", "--plugin", HERE / "fast_probe.py", *more]
    run = megaplug.train(recipe, *words, out=out, env=variables)
    steps = [[torch.load(out / f"{step}-{rank}.pt") for rank in range(layout.ranks)] for step in range(count)]
    return steps, run.manifest


def errors(found, wanted):
    """By name, over all the ranks: the size of the difference, the size of what is wanted, and how many numbers."""
    assert [list(each) for each in found] == [list(each) for each in wanted]
    sizes = {}
    for name in dict.fromkeys(name for each in wanted for name in each):
        ours, theirs = (
            torch.cat([each[name].flatten() for each in ranks if name in each]) for ranks in (found, wanted)
        )
        sizes[name] = float((ours - theirs).norm()), float(theirs.norm()), len(theirs)
    return sizes


def require_fused(layout, manifest):
    ran = {slot.removeprefix("speedup.") for slot, kernels in manifest["kernels"].items() if kernels}
    assert ran >= {*LAYERS[layout.model], "fused_loss"}, manifest["notices"]
    assert ("fused_scan" in ran) == ("fused_mamba" in LAYERS[layout.model] and "-cp" not in layout.words)
    if "fused_experts" in LAYERS[layout.model]:
        assert ("Triton router" in manifest["kernels"]["speedup.fused_experts"]) != ("z_loss" in layout.words)
    assert ("speedup.merged_rows" in manifest["components"]) == (MERGED in layout.words), manifest["notices"]
