"""The Triton kernels against plain FP32: in Triton's interpreter at toy sizes, and on a GPU at real ones."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from fast_bench import GPT_OSS, Bench, compare, error, plain_attention
from fast_expert_kernels import experts, on_stored_weights, router
from fast_fp8_kernels import casts, fp8_experts, fp8_mlp, fp8_projection, fp8_swiglu_in_gemms
from fast_layer_kernels import (
    attention,
    gdn,
    mamba,
    mlp,
    mlp_with_dropout_and_bias,
    normed_result,
    projection,
    shared_rows,
    softmax_attention,
)
from fast_step_kernels import adam_steps, exponentials_against_the_target, softmax_passes, softmax_with_entropy

from megaplug_fast.activations import GEGLU, SQUARED_RELU, SWIGLU
from megaplug_fast.ops.delta_inputs import GdnHeads, delta_inputs
from megaplug_fast.ops.gradients import SharedGradient

HERE = Path(__file__).parent
PACKS = {
    "ragged": [0, 1, 3, 63, 0, 0, 64, 65, *[211] * 30, 1666, 0],
    "full": [8192],
    "tiny samples": [1, 2, 3, 2] * 64 + [7680],
}
REAL_SIZES = {
    "2B mlp": (mlp, 2048, 6144, SWIGLU),
    "2B mlp in GEMMs": (mlp, 2048, 6144, SWIGLU, 0, True),
    "0.8B mlp in GEMMs": (mlp, 1024, 3584, SWIGLU, 0, True),
    "nano shared expert": (mlp, 2688, 3712, SQUARED_RELU),
    "2B gdn": (gdn, 16, 16, 128),
    "35B gdn": (gdn, 16, 32, 128),
    "nano mamba": (mamba, 64, 64, 8, 128),
    "nano mamba, on one of eight TP ranks": (mamba, 8, 64, 1, 128),
    "2B attention": (attention, 2, 4, 256),
    "35B attention": (attention, 2, 8, 256),
    "Qwen3 attention": (attention, 8, 4, 128, False, True, 1),
    "Llama attention": (attention, 8, 4, 128, False, False, 1),
    "attention with heads of 96": (attention, 8, 4, 96, False, True, 1),
    "Gemma post-norm": (normed_result, 3840),
    "Gemma adapted mlp": (mlp, 3840, 15360, GEGLU, 32),
    "8B mlp with dropout and a bias": (mlp_with_dropout_and_bias, 4096, 12288, SWIGLU, 32),
    "gpt-oss adapted experts": (experts, 2880, 2880, GPT_OSS, 16, 4, 32, 0, True),
    "DeepSeek router": (router, 7168, 256, 8, True, True, 8, 4),
    "35B experts": (experts, 2048, 512, SWIGLU, 32, 8),
    "nano experts": (experts, 2688, 1856, SQUARED_RELU, 16, 6),
    "9B adapted projection": (projection, 4096, 12352, 32),
    "9B adapted mlp": (mlp, 4096, 12288, SWIGLU, 32),
    "35B adapted experts": (experts, 2048, 512, SWIGLU, 32, 8, 32),
    "35B adapted experts, from eight ranks": (experts, 2048, 512, SWIGLU, 32, 8, 32, 8),
    "nano adapted experts, from eight ranks": (experts, 2688, 1856, SQUARED_RELU, 16, 6, 32, 8),
    "35B FP8 weights": (on_stored_weights, "fp8", 2048, 1024, 32, 32),
    "nano FP8 weights": (on_stored_weights, "fp8", 1856, 2688, 16, 32),
    "30B NF4 weights": (on_stored_weights, "nf4", 2048, 1536, 32, 32),
    "NF4 weights, with a last block that is cut short": (on_stored_weights, "nf4", 1000, 2688, 16, 32),
    "2B casts": (casts, 8224),
    "2B FP8 projection": (fp8_projection, 2048, 8224, 0),
    "9B FP8 adapted projection": (fp8_projection, 4096, 12352, 32),
    "35B FP8 projection, held in FP8": (fp8_projection, 4096, 2048, 32, True),
    "2B FP8 swiglu in GEMMs": (fp8_swiglu_in_gemms, 2048, 6144),
    "0.8B FP8 swiglu in GEMMs": (fp8_swiglu_in_gemms, 1024, 3584),
    "35B FP8 experts": (fp8_experts, 2048, 1024, 32, 8, 0),
    "nano FP8 adapted experts, held in FP8": (fp8_experts, 1856, 2688, 16, 6, 32, True),
    "35B router": (router, 2048, 256, 8, False),
    "Super's router": (router, 4096, 512, 22, True),
    "Super's adapted experts": (experts, 1024, 2688, SQUARED_RELU, 32, 22, 32),
    "nano router": (router, 2688, 128, 6, True),
    "9B shared rows": (shared_rows, 12352),
    "adam": (adam_steps, 12288 * 2048),
    "qwen softmax": (softmax_passes, 248320),
    "qwen softmax with entropy": (softmax_with_entropy, 248320, 0.7),
    "qwen exponentials": (exponentials_against_the_target, 248320, 2048, 208),
}
BF16 = 0.008  # one rounding to 8 bits gives 0.002, and these chains have up to five


@pytest.mark.slow
def test_in_the_interpreter():
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, HERE / "fast_kernels.py"], env=environment)
    for name, errors in json.loads(output).items():
        assert errors and all(error < 2e-5 for error in errors), (name, errors)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.gpu
@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("case", REAL_SIZES)
def test_at_real_sizes(case, pack):
    function, *sizes = REAL_SIZES[case]
    errors = function(Bench(PACKS[pack], "cuda", torch.bfloat16), *sizes)
    print(case, pack, "worst", max(errors))
    assert all(error < BF16 for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [77, 8192])
@pytest.mark.parametrize(
    "sizes", [(2048, 6144, SWIGLU, 0, True), (2688, 3712, SQUARED_RELU), (4096, 12288, SWIGLU, 32)]
)
def test_a_whole_mlp_in_fp8(sizes, tokens):
    """BF16's rounding between the GEMMs tips one value in fifty to the next FP8 number. Each GEMM alone is held
    to BF16 above, and the whole to FP32 in the interpreter."""
    errors = fp8_mlp(Bench([tokens], "cuda", torch.bfloat16), *sizes)
    print(sizes, tokens, "worst", max(errors))
    assert all(error < 0.04 for error in errors), errors


ADAPTED = {
    "9B mlp": (partial(mlp, hidden=4096, inner=12288, function=SWIGLU), 2 * BF16),
    "35B experts": (partial(experts, hidden=2048, inner=512, function=SWIGLU, count=16, top_k=8), 2 * BF16),
    "nano experts": (
        partial(experts, hidden=2688, inner=1856, function=SQUARED_RELU, count=8, top_k=6, senders=8),
        2 * BF16,
    ),
    "experts of one block": (partial(experts, hidden=64, inner=32, function=SWIGLU, count=8, top_k=2), 2 * BF16),
    "nano FP8 experts": (partial(fp8_experts, inputs=1856, outputs=2688, count=8, top_k=6, held=True), 2 * BF16),
    "9B FP8 mlp": (partial(fp8_mlp, hidden=4096, inner=12288, function=SWIGLU), 0.05),
}
"""Outside the activation's kernels, each adapter's term is rounded once more than in the cases above."""


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [1, 12, 48, 128, 200, 256, 512])
@pytest.mark.parametrize("case", ADAPTED)
def test_any_rank(case, rank):
    function, bound = ADAPTED[case]
    errors = function(Bench([1, 63, 1024, 211], "cuda", torch.bfloat16), rank=rank)
    print(case, rank, "worst", max(errors))
    assert all(error < bound for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size", "window"), [(8, 256, None), (32, 128, None), (16, 256, 127)])
def test_short_attention(heads, size, window):
    from megaplug_fast.branches.short_attention import attend, samples_of

    bench = Bench([0, 1, 3, 63, 0, 64, 65, *[211] * 10, 1024, 0], "cuda", torch.bfloat16)

    one = partial(plain_attention, sinks=None, scale=None, window=window)
    inputs = [bench.tokens(count * size).unflatten(1, (count, size)) for count in (heads, 2, 2)]
    row = samples_of(bench.row, size, window)
    errors = compare(lambda *x: [attend(*x, None, row, None, window)], lambda *x: [bench.each_sample(one, *x)], inputs)
    assert all(error < BF16 for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(32, 8, 128), (9, 3, 64), (64, 8, 64, 127, True), (64, 8, 64, None, True)])
def test_the_plugins_own_attention(sizes):
    errors = softmax_attention(Bench([1, 3, 63, 0, 64, 65, *[211] * 10, 1024, 7], "cuda", torch.bfloat16), *sizes)
    print(sizes, errors)
    assert all(error < BF16 for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_the_loss_at_the_full_vocabulary(share):
    from megaplug_fast.kernels.quack.exponentials import fill_exponentials
    from megaplug_fast.ops.cross_entropy import losses_and_predictions, supervised_losses
    from megaplug_fast.ops.output_head import Head

    bench = Bench([4096], "cuda", torch.bfloat16)
    hidden, weight = bench.tokens(2048), bench.weight(248320, 2048)
    labels, scales = torch.randint(248320, (4096,), device="cuda"), torch.rand(4096, device="cuda")
    scales *= torch.rand_like(scales) < share
    rows = scales.nonzero()[:, 0]

    def gradient_in_forward(x, w, exponentials=None):
        return supervised_losses(x, labels, Head(w, None, exponentials), rows, scales[rows])

    x, w = hidden.float().requires_grad_(), weight.float().requires_grad_()
    wanted = torch.nn.functional.cross_entropy(x @ w.T, labels, reduction="none")
    wanted.backward(scales)
    for losses in (
        gradient_in_forward,
        partial(gradient_in_forward, exponentials=fill_exponentials),
        lambda x, w: losses_and_predictions(x, labels, Head(w, None))[0],
    ):
        mine, head = hidden.clone().requires_grad_(), weight.clone().requires_grad_()
        head.main_grad = torch.zeros_like(w)
        (found := losses(mine, head)).backward(scales)
        assert error(found.detach()[rows], wanted.detach()[rows]) < 1e-3
        assert error(mine.grad, x.grad) < BF16 and error(head.main_grad, w.grad) < BF16


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [1e-3, 1, 30, 70, 300])
def test_the_exponentials_for_tokens_from_certain_to_absurd(loss):
    """Each token is sure of one word. Only at the smallest loss is that its target."""
    from megaplug_fast.kernels.quack.exponentials import fill_exponentials

    weight = Bench([], "cuda", torch.bfloat16).weight(248320, 2048, std=2048**-0.5)
    targets = torch.tensor([0, 207, 208, 248319, 131072], device="cuda")
    hidden = weight[targets] * 19.3 if loss < 1 else weight[targets - 300] * loss
    logits, space = hidden.float() @ weight.float().T, hidden.new_empty(5, 248320)
    losses, totals = fill_exponentials(space, hidden, weight, targets)
    wanted = torch.nn.functional.cross_entropy(logits.double(), targets, reduction="none")
    assert losses.tolist() == pytest.approx(wanted.tolist(), rel=2e-3) and float(wanted.mean()) > loss / 2
    others = logits.double().softmax(1).scatter(1, targets[:, None], 0)
    assert error(space / totals[:, None], others) < BF16


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 77])
def test_swiglu_in_gemms_on_a_few_supervised_tokens(tokens):
    errors = mlp(Bench([tokens], "cuda", torch.bfloat16), 2048, 6144, SWIGLU, 0, True)
    assert all(error < BF16 for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["public", "kept states", "spare segments"])
@pytest.mark.parametrize("values", [16, 32])
def test_flash_qla_keeps_joined_samples_apart(values, way):
    from flash_qla import chunk_gated_delta_rule

    from megaplug_qwen35.gdn import kept_states
    from megaplug_qwen35.gdn.reference import gated_delta_rule

    bench = Bench([1, 3, 63, 0, 64, 65, 1, 1, *[211] * 37, 187], "cuda", torch.bfloat16)
    heads, row, runs = GdnHeads(16, values, 128), bench.row, bench.row.coalesced(132 // values)
    weights = [bench.weight(128 * (32 + values), 1, 4, std=0.5), bench.weight(values) - 4, bench.weight(values)]
    projected = bench.tokens(128 * (32 + 2 * values) + 2 * values)  # the state decays slowly, and so would leak far

    def inputs(x):
        return [part[None] for part in delta_inputs(x, SharedGradient(x), weights, row.positions, heads)]

    def fast(q, k, v, g, beta):
        g = torch.where(row.positions[:, None] > 0, g, g.detach())
        if way == "public":
            return chunk_gated_delta_rule(q, k, v, g, beta, cu_seqlens=runs.cu_seqlens, auto_cp=False)[:1]
        cu_seqlens = runs.cu_seqlens if way == "kept states" else kept_states.with_chunks(*runs.chunks(12))
        return [kept_states.gated_delta_rule(q, k, v, g, beta, cu_seqlens)]

    errors = compare(fast, lambda *x: gated_delta_rule(*x, cu_seqlens=row.cu_seqlens)[:1], inputs(projected))
    print(values, len(runs.cu_seqlens) - 1, "runs", errors)
    assert len(runs.cu_seqlens) - 1 <= 132 // values and all(error < 2 * BF16 for error in errors), errors
    # The decays stay: they are summed along a chunk, and other sums would round otherwise.
    changed = projected.clone()
    changed[:67, :-values] = bench.tokens(projected.size(1) - values)[:67]
    before, after = (fast(*inputs(x))[0][0, 67:].float() for x in (projected, changed))
    assert float((before - after).abs().max()) < 1e-20
