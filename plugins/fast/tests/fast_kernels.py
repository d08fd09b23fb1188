"""A script for Triton's interpreter: the errors of every operation at toy sizes, as JSON."""

import json

import torch
from fast_bench import OFTEN_CLAMPED, Bench
from fast_expert_kernels import experts, on_stored_weights, router
from fast_fp8_kernels import casts, fp8_experts, fp8_mlp, fp8_projection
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
from fast_step_kernels import (
    adam_steps,
    exponentials_against_the_target,
    loss_by_exponentials,
    softmax_passes,
    softmax_with_entropy,
)

from megaplug_fast.activations import GEGLU, SQUARED_RELU, SWIGLU

if __name__ == "__main__":
    import fast_interpreter  # noqa: F401

    torch.manual_seed(0)
    ragged, full = Bench([0, 1, 3, 0, 0, 27, 2, 32, 4, 0]), Bench([64])
    results = {
        "swiglu": mlp(ragged, 48, 600, SWIGLU),
        "squared relu": mlp(full, 64, 24, SQUARED_RELU),
        "gdn": gdn(ragged, 2, 4, 16),
        "gdn, one sample": gdn(full, 2, 2, 16),
        "mamba": mamba(Bench([1, 3, 0, 140, 48, 2, 70]), 4, 16, 2, 16),
        "mamba, with samples across and at the ends of pieces": mamba(Bench([30, 738, 256, 41]), 4, 16, 2, 16),
        "attention": attention(ragged, 2, 3, 32),
        "attention with norms and whole rotation": attention(ragged, 2, 3, 24, gated=False, rotated=1),
        "attention with rotation alone": attention(ragged, 2, 3, 24, gated=False, qk_norm=False, rotated=1),
        "attention with half of a head of 24 rotated": attention(ragged, 2, 3, 24, gated=False, rotated=0.5),
        "attention with norms alone": attention(full, 1, 2, 16, gated=False, rotated=0),
        "attention with a gate alone": attention(full, 1, 2, 16, qk_norm=False, rotated=0),
        "softmax attention": softmax_attention(Bench([1, 3, 0, 140, 48, 2, 70]), 4, 2, 16),
        "softmax attention, with a window and sinks": softmax_attention(Bench([5, 130, 57]), 2, 1, 16, 40, True),
        "post-norm": normed_result(ragged, 48),
        "geglu": mlp(full, 32, 40, GEGLU),
        "adapted geglu": mlp(full, 32, 40, GEGLU, rank=8),
        "clamped swiglu with dropout and a bias": mlp_with_dropout_and_bias(ragged, 32, 40, OFTEN_CLAMPED, 8),
        "clamped experts with biases": experts(ragged, 48, 24, OFTEN_CLAMPED, 4, 2, rank=8, biases=True),
        "the same from three ranks": experts(ragged, 48, 24, OFTEN_CLAMPED, 4, 2, senders=3, biases=True),
        "router with groups": router(ragged, 32, 24, 4, True, groups=4, top_groups=2),
        "adapted projection": projection(ragged, 40, 24, 4),
        "adapted swiglu": mlp(ragged, 48, 1100, SWIGLU, rank=24),
        "adapted swiglu, at a rank of three tiles": mlp(ragged, 48, 40, SWIGLU, rank=136),
        "adapted squared relu": mlp(full, 64, 24, SQUARED_RELU, rank=8),
        "adapted squared relu, at rank 1": mlp(full, 64, 24, SQUARED_RELU, rank=1),
        "swiglu experts": experts(Bench([150]), 80, 24, SWIGLU, 4, 2),
        "adapted experts": experts(Bench([150]), 80, 24, SWIGLU, 4, 2, rank=8),
        "adapted experts, at a rank of two tiles": experts(ragged, 80, 24, SWIGLU, 4, 2, rank=70),
        "experts, sorted": experts(ragged, 64, 64, SQUARED_RELU, 4, 2, senders=1),
        "adapted experts, from three ranks": experts(Bench([150]), 64, 64, SQUARED_RELU, 4, 2, rank=4, senders=3),
        "FP8 weights": on_stored_weights(Bench([150]), "fp8", 80, 24, 4, 4),
        "FP8 weights, in whole tiles": on_stored_weights(ragged, "fp8", 64, 64, 3, 4),
        "NF4 weights": on_stored_weights(ragged, "nf4", 128, 40, 3, 4),
        "NF4 weights, with a last block that is cut short": on_stored_weights(ragged, "nf4", 104, 24, 3, 4),
        "casts": casts(Bench([150]), 80),
        "FP8 projection": fp8_projection(ragged, 48, 32, 0),
        "FP8 adapted projection": fp8_projection(ragged, 48, 32, 4),
        "FP8 projection, held in FP8": fp8_projection(full, 48, 32, 4, held=True),
        "FP8 swiglu": fp8_mlp(ragged, 32, 48, SWIGLU),
        "FP8 adapted squared relu": fp8_mlp(full, 32, 48, SQUARED_RELU, 8),
        "FP8 adapted swiglu, at an odd rank": fp8_mlp(full, 32, 48, SWIGLU, 12),
        "FP8 experts": fp8_experts(Bench([150]), 80, 32, 3, 2, 0),
        "FP8 adapted experts, held in FP8": fp8_experts(ragged, 64, 48, 3, 2, 4, held=True),
        "softmax router": router(ragged, 32, 12, 3, False),
        "softmax router, not normalized": router(full, 32, 8, 2, False, normalized=False),
        "sigmoid router": router(ragged, 32, 12, 3, True),
        "router with 22 of 512 experts": router(Bench([5, 11]), 32, 512, 22, True),
        "22 experts a token": experts(Bench([8]), 16, 16, SQUARED_RELU, 24, 22, rank=4),
        "exponentials": exponentials_against_the_target(full, 301, 272, 48),
        "loss by exponentials": loss_by_exponentials(full, 50, 16),
        "padded exponentials": exponentials_against_the_target(full, 301, 272, 48, 83),
        "token rows by exponentials": loss_by_exponentials(full, 50, 16, (1, 2, 40)),
        "shared rows": shared_rows(ragged, 2100),
        "adam": adam_steps(full, 3001),
        "softmax": softmax_passes(ragged, 10_000),
        "softmax with entropy": softmax_with_entropy(full, 20_000, 0.7),
        "softmax with entropy, narrower than a block": softmax_with_entropy(full, 50, 2.0),
    }
    print(json.dumps(results))
