"""At real widths, every kernel that depends on an adapter's rank fits the GPU. Triton compiles without one."""

import json
import os
import subprocess
import sys

import pytest
from fast_layouts import HERE

from megaplug_fast.activations import SQUARED_RELU, SWIGLU
from megaplug_fast.speedups import fused_experts, fused_scan

pytestmark = pytest.mark.slow
HOPPER, SM_120 = (90, 232_448), (120, 101_376)
"""A compute capability, and the bytes of shared memory that one program can have there."""


def setting(hidden, **more):
    """Meta tensors have no GEMM with a wider result, so the gradients stay in BF16. No adapter's kernel sees them."""
    return {"dtype": "bfloat16", "grad_dtype": "bfloat16", "trains_base": False, "hidden_size": hidden, **more}


def qwen_mlp(rank, **precision):
    sizes = {"width": 12288, "activation": SWIGLU, "ranks": [rank, rank], "weighted": False}
    return "dense:feed_forward", {"setting": setting(4096, **precision), **sizes}


def qwen_experts(rank, **precision):
    sizes = {"experts": 256, "top_k": 8, "ep_size": 1, "width": 512, "activation": SWIGLU, "ranks": [rank, rank]}
    return "experts:without_dispatcher", {"setting": setting(2048, **precision), "biases": False, **sizes}


def nano_experts(rank, **precision):
    sizes = {"experts": 128, "top_k": 6, "ep_size": 1, "width": 1856, "activation": SQUARED_RELU, "ranks": [rank, rank]}
    return "experts:without_dispatcher", {"setting": setting(2688, **precision), "biases": False, **sizes}


def small_experts(rank):
    sizes = {"experts": 8, "top_k": 2, "ep_size": 1, "width": 32, "activation": SWIGLU, "ranks": [rank, rank]}
    return "experts:without_dispatcher", {"setting": setting(64), "biases": False, **sizes}


def needed_bytes(tmp_path, card, jobs):
    """By job, and in it by kernel."""
    command = [sys.executable, HERE / "fast_shared_memory.py", *map(str, card), json.dumps(list(jobs.values()))]
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    return dict(zip(jobs, json.loads(subprocess.check_output(command, env=os.environ | variables)), strict=True))


def too_large(needed, card):
    return {(job, kernel): size for job in needed for kernel, size in needed[job].items() if size > card[1]}


def test_every_rank_fits_hopper(tmp_path):
    """64 is the largest rank inside the activation's kernels. The others sum over a larger one in tiles of 64."""
    jobs = {f"MLP {rank}": qwen_mlp(rank) for rank in (1, 12, 32, 48, 64, 128, 200, 256, 1024)}
    jobs["MLP 64, in FP8"] = qwen_mlp(64, fp8_gemms=True)
    jobs["Qwen's experts 200"] = qwen_experts(200)
    jobs["Qwen's experts 1024, on FP8 weights"] = qwen_experts(1024, fp8_storage=True)
    jobs["Nano's experts 256, in FP8"] = nano_experts(256, fp8_gemms=True, fp8_storage=True)
    jobs["Experts 256, with inputs of one block"] = small_experts(256)
    needed = needed_bytes(tmp_path, HOPPER, jobs)
    assert not too_large(needed, HOPPER)
    kernels = {"activation._forward", "activation._backward", "lora._add_lora", "grouped._gemm"}
    assert kernels <= {kernel for each in needed.values() for kernel, size in each.items() if size}
    assert needed["MLP 32"]["activation._backward"] == 81_920, "rank 32 should keep the tiles that were timed"
    assert needed["MLP 64"]["activation._backward"] == 133_120


def test_sm_120_fits_all_but_the_speedups_that_it_leaves_out(tmp_path):
    jobs = {f"MLP {rank}": qwen_mlp(rank) for rank in (32, 64, 256)}
    jobs["experts"] = qwen_experts(0)
    jobs["Mamba"] = (
        "mixers:mamba",
        {"setting": setting(2688), "heads": 64, "head_dim": 64, "groups": 8, "state_dim": 128},
    )
    assert too_large(needed_bytes(tmp_path, SM_120, jobs), SM_120) == {
        ("experts", "grouped._gemm"): fused_experts.SHARED_KIB * 1024,
        ("Mamba", "scan._backward"): fused_scan.SHARED_KIB * 1024,
    }
