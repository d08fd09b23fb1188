"""Time causal attention on one long packed sample, in TFLOP/s: cuDNN's, FlashAttention 4's and PyTorch's.

    python long_attention.py

It needs the package flash-attn-4. The backward pass counts as 2.5 forward passes.
"""

import os
from collections.abc import Callable

import torch
from flash_attn.cute import flash_attn_varlen_func
from torch import Tensor
from transformer_engine.pytorch import DotProductAttention
from triton.testing import do_bench

TOKENS = 32768
# Each shape is (query heads, key and value heads, head size).
SHAPES = {"Qwen3.5-2B": (8, 2, 256), "Qwen3-8B": (32, 8, 128)}

type Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def kernels(heads: int, groups: int, size: int) -> dict[str, Kernel]:
    bounds = torch.tensor([0, TOKENS], dtype=torch.int32, device="cuda")
    module = DotProductAttention(heads, size, num_gqa_groups=groups, qkv_format="thd", attn_mask_type="padding_causal")
    lengths = {"cu_seqlens_q": bounds, "max_seqlen_q": TOKENS}
    return {
        "cuDNN": lambda *qkv: module(*qkv, **lengths, cu_seqlens_kv=bounds, max_seqlen_kv=TOKENS),
        "PyTorch": lambda *qkv: torch.ops.aten._flash_attention_forward(
            *qkv, bounds, bounds, TOKENS, TOKENS, 0.0, True, False
        )[0],
        "FlashAttention 4": lambda *qkv: flash_attn_varlen_func(
            *qkv, **lengths, cu_seqlens_k=bounds, max_seqlen_k=TOKENS, causal=True
        )[0],
    }


def rates(kernel: Kernel, qkv: list[Tensor]) -> tuple[float, float]:
    """Return the rates of the forward and the backward pass."""
    grad = torch.randn_like(kernel(*qkv))
    forward = do_bench(lambda: kernel(*qkv), rep=300)
    both = do_bench(lambda: torch.autograd.grad(kernel(*qkv), qkv, grad), rep=300)
    work = 2e-9 * TOKENS * qkv[0].numel()
    return work / forward, 2.5 * work / (both - forward)


def compare(title: str, heads: int, groups: int, size: int) -> None:
    options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    qkv = [torch.randn(TOKENS, count, size, **options) for count in (heads, groups, groups)]
    named = kernels(heads, groups, size)
    expected = named["cuDNN"](*qkv).flatten()
    for name, kernel in named.items():
        torch.testing.assert_close(kernel(*qkv).flatten(), expected, atol=2e-2, rtol=2e-2)
        forward, backward = rates(kernel, qkv)
        print(f"{title}, {name}: forward {forward:.0f}, backward {backward:.0f}", flush=True)


if __name__ == "__main__":
    os.environ["NVTE_FLASH_ATTN"] = "0"  # This leaves Transformer Engine only cuDNN.
    for title, shape in SHAPES.items():
        compare(title, *shape)
