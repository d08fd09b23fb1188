"""The jobs that speed.py times."""

from typing import NamedTuple

FULL_RECOMPUTE = "model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1"
# DeepEP and HybridEP need real peers, so the one-rank jobs use all-to-all.
ALL_TO_ALL = "dispatcher=auto model.moe_flex_dispatcher_num_sms=null"
QWEN_2B = "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config"
QWEN_35B = "qwen35_text_35b_a3b_peft_thd_1gpu_h100_bf16_config train.global_batch_size=2"
# Nano's LoRA jobs adapt every linear layer and balance the routers, which is more work than the recipes' default.
NANO_WHOLE = """peft.target_modules=[linear_qkv,linear_proj,linear_fc1,linear_fc2,in_proj,out_proj]
    model.moe_router_bias_update_rate=1e-3"""
NANO = f"nemotron_3_nano_peft_1gpu_h100_bf16_config train.global_batch_size=2 model.seq_length=8192 {NANO_WHOLE}"
QWEN_9B = "qwen35_text_9b_peft_thd_1gpu_h100_bf16_config train.global_batch_size=8"
FP8 = "mixed_precision=bf16_with_fp8_current_scaling_mixed"
SMALL_35B, SMALL_NANO = (f"{job} base_weights=fp8 {FP8}" for job in (f"{QWEN_35B} model.seq_length=8192", NANO))
NO_RECOMPUTE = "model.recompute_granularity=null model.recompute_method=null model.recompute_num_layers=null"
GDN_RECOMPUTE = """model.recompute_granularity=selective model.recompute_modules=[gdn]
    model.recompute_method=null model.recompute_num_layers=null"""
MLP_RECOMPUTE = "model.recompute_granularity=selective model.recompute_modules=[mlp]"
DENSE_LORA = "hf_peft_config train.global_batch_size=8"
QWEN3_8B = f"{DENSE_LORA} model=qwen3_8b"
QWEN3_SMALL = "hf_sft_config model=qwen3_1p7b train.global_batch_size=8 model.seq_length=8192"
ONE_ROW = "max_tokens_per_gpu=4096"
MOE_LORA = "hf_peft_config train.global_batch_size=2 model.seq_length=8192"
LARGE_MOE_IN_NF4 = f"{MOE_LORA} {FULL_RECOMPUTE} max_tokens_per_gpu=8192 base_weights=nf4"
TWO_ROWS_IN_NF4 = f"hf_peft_config train.global_batch_size=2 {FULL_RECOMPUTE} base_weights=nf4"
PAIRS = "model.recompute_num_layers=2"
WITH_GRAPHS = "[auto,cuda_graphs]"
"""A job names the graphs if it fills over 90% of the card, since `auto` then leaves them out."""
ONE_LONG_ROW = f"hf_peft_config train.global_batch_size=1 {FULL_RECOMPUTE} {PAIRS} offload=activations"


class Job(NamedTuple):
    title: str
    words: str
    ranks: int = 1
    """Above 1, it runs as the first of that many ranks, with mirror images for peers."""
    sharers: int = 1
    """This many ranks work on each token: TP x CP."""
    for_stock: str | None = ""
    """The baseline (`speedups=none`) also gets these overrides. None skips the baseline, as where it does not fit."""
    for_graphs: str | None = ""
    """The runs that name `cuda_graphs`, or leave them out, also get these overrides. None skips those runs."""
    speedups: str = "auto"
    sample: int | None = None
    """Each row is one sample of this many tokens."""
    cap_gib: int | None = None
    """The job also runs with its allocator held to this size, as on a smaller card."""
    for_capped: str = ""
    """That run also gets these overrides."""


def _gb200_slice(title: str, recipe: str, model: str, experts: bool = True) -> Job:
    """The baseline keeps the recipe's own CUDA graphs. They rule out the fused layers, so `auto` drops them."""
    words = f"{recipe} model={model} train.global_batch_size=8 dataset=mock"
    if experts:
        words += f" -ep 1 {ALL_TO_ALL}"
    return Job(title, words, for_graphs="model.cuda_graph_impl=none")


def _in_rows_of_4096(title: str, words: str) -> Job:
    """This is the job that NeMo AutoModel publishes, whose routing is forced to be even."""
    common = f"""nemotron_3_nano_pretrain_8gpu_h100_bf16_config train.global_batch_size=128 dataset=mock {ALL_TO_ALL}
        model.seq_length=4096 -tp 4 callbacks=[even_rank]"""
    title = f"Nano pretraining in rows of 4,096, TP4 EP8, {title}"
    return Job(title, f"{common} {words}", 8, 4, for_stock=None, for_graphs=None, speedups=WITH_GRAPHS)


JOBS = {
    "0.8b": Job("Qwen3.5-0.8B SFT", "qwen35_text_0p8b_sft_thd_1gpu_h100_bf16_config"),
    "2b": Job("Qwen3.5-2B SFT", QWEN_2B),
    "long": Job(
        "The same on samples of 32,768 tokens",
        f"{QWEN_2B} model.seq_length=32768 train.global_batch_size=2 {FULL_RECOMPUTE}",
        sample=32768,
    ),
    "long-roomy": Job(
        "The same, recomputing only the MLPs",
        f"{QWEN_2B} model.seq_length=32768 train.global_batch_size=2 {MLP_RECOMPUTE}",
        for_stock=f"{FULL_RECOMPUTE} model.recompute_modules=[]",
        sample=32768,
    ),
    "qwen-slice": Job("A slice of 35B-A3B, SFT", f"{QWEN_2B} model=qwen35_35b_a3b_slice"),
    "nano-slice": Job(
        "A slice of Nano, SFT",
        f"""nemotron_3_nano_sft_8gpu_h100_bf16_config model=nemotron_3_nano_slice -tp 1 -ep 1 {ALL_TO_ALL}
        model.sequence_parallel=false model.seq_length=8192 train.global_batch_size=8 optimizer.lr=2e-5
        model.cross_entropy_fusion_impl=te model.moe_router_fusion=true train.manual_gc=true""",
    ),
    "9b": Job("Qwen3.5-9B LoRA", QWEN_9B),
    "35b": Job("35B-A3B LoRA", f"{QWEN_35B} model.seq_length=8192", for_stock=None),
    "35b-4096": Job("The same in rows of 4,096", QWEN_35B),
    "nano": Job("Nano LoRA", NANO, for_stock=FULL_RECOMPUTE),
    "35b-ep8": Job(
        "35B-A3B LoRA, EP8", "qwen35_text_35b_a3b_peft_thd_8gpu_h100_bf16_config train.global_batch_size=32", 8
    ),
    "nano-ep8": Job(
        "Nano LoRA, EP8",
        f"nemotron_3_nano_peft_8gpu_h100_bf16_config train.global_batch_size=32 {ALL_TO_ALL} {NANO_WHOLE}",
        8,
    ),
    "nano-sft": Job(
        "Nano SFT, TP4 EP8",
        f"nemotron_3_nano_sft_8gpu_h100_bf16_config train.global_batch_size=8 {ALL_TO_ALL}",
        8,
        4,
        speedups=WITH_GRAPHS,
    ),
    "35b-sft": Job(
        "35B-A3B SFT, one stage, TP2 CP2 EP8",
        "qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config -pp 1 model=qwen35_35b_a3b_stage",
        8,
        4,
    ),
    "nano-pretrain": Job(
        "Nano pretraining, TP8 EP8",
        f"nemotron_3_nano_pretrain_8gpu_h100_bf16_config train.global_batch_size=4 dataset=mock {ALL_TO_ALL}",
        8,
        8,
    ),
    # This is the fastest layout without offload that `plan` finds for this job on eight H100s.
    "nano-pretrain-4096": _in_rows_of_4096("with full recompute", f"train.micro_batch_size=8 {FULL_RECOMPUTE}"),
    "nano-pretrain-4096-plain": _in_rows_of_4096(
        "without recompute", "train.micro_batch_size=2 model.recompute_modules=[layernorm]"
    ),
    "9b-gb200": _gb200_slice(
        "8 layers of the 9B, GB200 recipe", "qwen35_text_9b_pretrain_config", "qwen35_9b_stage", experts=False
    ),
    "35b-gb200": _gb200_slice(
        "A slice of 35B-A3B, GB200 recipe", "qwen35_text_35b_a3b_pretrain_config", "qwen35_35b_a3b_slice"
    ),
    "nano-gb200": _gb200_slice(
        "A slice of Nano, GB200 recipe", "nemotron_3_nano_gb200_pretrain_config", "nemotron_3_nano_slice"
    ),
    "35b-fp8": Job("35B-A3B LoRA, FP8 weights and GEMMs", SMALL_35B, for_stock=None),
    "nano-fp8": Job("Nano LoRA, FP8 weights and GEMMs", SMALL_NANO, for_stock=None),
    "35b-roomy": Job("That 35B, recomputing only GDN", f"{SMALL_35B} {GDN_RECOMPUTE}", for_stock=None),
    "nano-roomy": Job("That Nano without recompute", f"{SMALL_NANO} {NO_RECOMPUTE}", for_stock=None),
    "2b-fp8": Job("Qwen3.5-2B SFT, FP8 GEMMs", f"{QWEN_2B} {FP8}"),
    "9b-fp8": Job("Qwen3.5-9B LoRA, FP8 GEMMs", f"{QWEN_9B} {FP8} {ONE_ROW}", for_stock=None),
    "qwen3-8b": Job("Qwen3-8B LoRA", QWEN3_8B),
    "qwen3-8b-128": Job("The same at rank 128", f"{QWEN3_8B} peft.dim=128", for_stock=None),
    "qwen3-8b-dropout": Job(
        "The same at rank 32, with LoRA dropout", f"{QWEN3_8B} peft.dropout=0.05", for_stock=None, for_graphs=None
    ),
    "qwen3-8b-fp8": Job("Qwen3-8B LoRA, FP8 GEMMs", f"{QWEN3_8B} {FP8}", for_stock=None),
    "llama-8b": Job("Llama-3.1-8B LoRA", f"{DENSE_LORA} model=llama31_8b"),
    "gemma3-12b": Job("Gemma 3 12B LoRA", f"{DENSE_LORA} model=gemma3_12b"),
    "qwen3-1.7b": Job("Qwen3-1.7B SFT", QWEN3_SMALL),
    "qwen3-1.7b-fp8": Job("Qwen3-1.7B SFT, FP8 GEMMs", f"{QWEN3_SMALL} {FP8}", for_stock=None),
    "qwen3-30b": Job("Qwen3-30B-A3B LoRA", f"{MOE_LORA} model=qwen3_30b_a3b {FULL_RECOMPUTE}"),
    "qwen3-8b-nf4": Job("Qwen3-8B LoRA, NF4 weights", f"{QWEN3_8B} base_weights=nf4", for_stock=None),
    "qwen3-30b-nf4": Job(
        "Qwen3-30B-A3B LoRA, NF4 weights",
        f"{TWO_ROWS_IN_NF4} model=qwen3_30b_a3b",
        for_stock=None,
        cap_gib=22,
        for_capped=ONE_ROW,
    ),
    "27b-nf4": Job(
        "Qwen3.5-27B LoRA, NF4 weights",
        f"{TWO_ROWS_IN_NF4} model=qwen35_27b {PAIRS}",
        for_stock=None,
        cap_gib=22,
        for_capped=f"{ONE_ROW} offload=activations_and_embedding",
    ),
    "35b-nf4": Job("35B-A3B LoRA, NF4 weights", f"{QWEN_35B} model.seq_length=8192 base_weights=nf4", for_stock=None),
    "9b-262k": Job(
        "Qwen3.5-9B LoRA on one sample of 262,144 tokens",
        f"{ONE_LONG_ROW} model=qwen35_9b model.seq_length=262144",
        for_stock=None,
        for_graphs=None,
        sample=262144,
    ),
    "4b-131k": Job(
        "Qwen3.5-4B LoRA on one sample of 131,072 tokens",
        f"{ONE_LONG_ROW} model=qwen35_4b model.seq_length=131072",
        for_stock=None,
        for_graphs=None,
        sample=131072,
        cap_gib=44,
    ),
    "122b-nf4": Job(
        "Qwen3.5-122B-A10B LoRA, NF4 weights", f"{LARGE_MOE_IN_NF4} model=qwen35_122b_a10b", for_stock=None
    ),
    "super-nf4": Job(
        "Nemotron 3 Super LoRA, NF4 weights", f"{LARGE_MOE_IN_NF4} model=nemotron_3_super", for_stock=None
    ),
    "gpt-oss-20b": Job("gpt-oss-20b LoRA", f"{MOE_LORA} model=gpt_oss_20b", for_stock=FULL_RECOMPUTE),
    "glm-4.7-flash": Job("GLM-4.7-Flash LoRA", f"{MOE_LORA} model=glm47_flash {FULL_RECOMPUTE}", for_graphs=None),
}
