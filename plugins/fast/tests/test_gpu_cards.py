"""The tiles of other cards, on the GPU that is there, against plain FP32. Each set of tiles has one case.

Hopper's tiles, which sm_100 shares, are in test_kernels.py. sm_80 has Hopper's GEMM, and sm_86 and sm_89 are alike.
"""

import pytest
import torch
from fast_bench import Bench, error
from fast_cards import pose_as
from fast_expert_kernels import experts
from fast_fp8_kernels import fp8_experts
from fast_layer_kernels import mamba

from megaplug_fast.activations import SWIGLU
from megaplug_fast.kernels.triton.grouped import MatrixTable, add_grouped_wgrad
from megaplug_fast.kernels.triton.schedule import Schedule

pytestmark = pytest.mark.gpu
LENGTHS = [1, 63, 0, 1024, 211]
BF16 = 0.008


def narrow_wgrad(bench, inputs, outputs):
    """`main_grad` has the model's own precision, and already holds something."""
    x, grad = bench.tokens(inputs), bench.tokens(outputs)
    counts = [len(x) - 77, 0, 77]
    main_grads = bench.weight(len(counts), outputs, inputs, std=10)
    pairs = zip(grad.float().split(counts), x.float().split(counts), strict=True)
    wanted = main_grads + torch.stack([left.T @ right for left, right in pairs])
    schedule = Schedule.build(torch.tensor([counts], device=bench.device), len(x))
    add_grouped_wgrad(MatrixTable.from_stack(main_grads, None), grad, x, 1, 1, schedule)
    return list(map(error, main_grads, wanted))


CASES = {
    "99 KiB: experts at rank 256": (120, torch.bfloat16, 2 * BF16, experts, 2048, 768, SWIGLU, 8, 4, 256),
    "99 KiB: FP8 experts at rank 8": (89, torch.bfloat16, BF16, fp8_experts, 2048, 1536, 8, 4, 8),
    "before Hopper: wgrad without atomics": (80, torch.bfloat16, BF16, narrow_wgrad, 1856, 2688),
    "99 and 163 KiB: Nano's scan": (80, torch.bfloat16, 2 * BF16, mamba, 64, 64, 8, 128),
    "99 KiB: the scan in FP32": (86, torch.float32, 1e-3, mamba, 4, 16, 2, 16),
}


@pytest.mark.parametrize("case", CASES)
def test_another_cards_tiles(case, monkeypatch):
    capability, dtype, bound, function, *sizes = CASES[case]
    pose_as(capability, monkeypatch.setattr)
    torch.manual_seed(0)
    errors = function(Bench(LENGTHS, "cuda", dtype), *sizes)
    print(case, "worst", max(errors))
    assert all(each < bound for each in errors), errors
