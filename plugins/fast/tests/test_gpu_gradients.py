"""The first gradients of the benchmark's three models: with the speedups they are as close to FP32 as stock's."""

import gc
import importlib
import os
import re
from collections import Counter
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda_platform")]
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # before cuBLAS loads, or Transformer Engine's FP32 products are TF32

LENGTHS = [1, 3, 63, 64, 65, 129, *[211] * 7, 246]
OFFSETS = [0, *accumulate(LENGTHS)]
ROWS = 8
"""Each is compared by itself. One row's error, or that of their sum, is largely chance where a few numbers make it:
the slowest heads' decays, or the tokens that go to other experts than in FP32."""


def build(name, exact):
    """Stock with every fusion in BF16, or the reference kernels in FP32."""
    import torch
    from megatron.bridge import AutoBridge
    from megatron.core.transformer.enums import AttnBackend

    os.environ.setdefault("MASTER_PORT", "0")
    qwen = name.startswith("qwen")
    provider = importlib.import_module("megaplug_qwen35.model" if qwen else "megaplug_nemotron.model")
    backend = importlib.import_module("megaplug_qwen35.gdn.install" if qwen else "megaplug_nemotron.mamba.install")
    bridge = AutoBridge.from_hf_config(provider.text_config(name) if qwen else provider.hf_config(name))
    model = bridge.get_model_config()
    model.mtp_num_layers, model.calculate_per_token_loss, model.seq_length = None, True, OFFSETS[-1]
    model.moe_token_dispatcher_type, model.moe_shared_expert_overlap = "alltoall", False
    model.cross_entropy_fusion_impl, model.moe_aux_loss_coeff, model.attention_backend = "te", 0.0, AttnBackend.auto
    fusions = ["cross_entropy_loss_fusion", "gradient_accumulation_fusion", "moe_permute_fusion", "moe_router_fusion"]
    fusions += ["gdn_pre_gated_delta_rule_fusion", "gdn_gated_output_norm_fusion", "bias_activation_fusion"] * qwen
    for fusion in fusions:
        setattr(model, fusion, not exact)
    if exact:
        model.params_dtype, model.bf16, model.autocast_dtype = torch.float32, False, None
    kernel = "reference" if exact else "flash_qla" if qwen else "mamba_ssm"
    backend.configure(kernel, SimpleNamespace(model=model))
    (chunk,) = bridge.get_model(model, load_weights=False, wrap_with_ddp=False, mixed_precision_wrapper=None)
    backend.install(kernel, chunk)
    return chunk if exact else chunk.bfloat16()


def plain_attention(query, key, value, *rest, **options):
    import torch

    def one(start, end):
        heads = (x[start:end].transpose(0, 1) for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)

    return torch.cat([one(*span) for span in pairwise(OFFSETS)], dim=1).transpose(0, 1).flatten(1)


def gradients(chunk, tokens, labels):
    import torch
    from megatron.core.packed_seq_params import PackedSeqParams

    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(tokens.device)
    mask, offsets = (positions >= 80).float(), torch.tensor(OFFSETS, dtype=torch.int32, device=tokens.device)
    longest = {"max_seqlen_q": max(LENGTHS), "max_seqlen_kv": max(LENGTHS)}
    for weight in chunk.parameters():  # what Core's data-parallel wrapper would do
        weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight, dtype=torch.float32), False
    packing = PackedSeqParams("thd", offsets, offsets, total_tokens=OFFSETS[-1], **longest)
    losses = chunk(tokens, positions, None, labels=labels, loss_mask=mask, packed_seq_params=packing)
    (losses * mask).sum().backward()
    found = {}
    for name, weight in chunk.named_parameters():
        found[name] = weight.main_grad
        if weight.grad is not None and (not weight.grad_added_to_main_grad or getattr(weight, "zero_out_wgrad", False)):
            found[name] += weight.grad
        weight.grad = weight.main_grad = None
    return found


def squares(found, minus=None):
    """Summed for each kind of parameter over all the layers, and for the whole gradient."""
    sums = Counter()
    for name, gradient in found.items():
        square = float((gradient - minus[name] if minus else gradient).square().sum())
        sums.update(dict.fromkeys((re.sub(r"\.\d+\.|\d+$", ".", name), "all"), square))
    return sums


def errors(wide, *chunks):
    """Each chunk's, relative and by kind."""
    import torch

    torch.manual_seed(1)
    sizes, wrong = Counter(), [Counter() for _ in chunks]
    for row in torch.randint(40_000, (ROWS, 2, 1, OFFSETS[-1]), device="cuda"):
        exact = gradients(wide, *row)
        sizes.update(squares(exact))
        for chunk, sums in zip(chunks, wrong, strict=True):
            sums.update(squares(gradients(chunk, *row), minus=exact))
    return [{kind: (sums[kind] / size) ** 0.5 for kind, size in sizes.items()} for sums in wrong]


def with_one_set_of_weights(name):
    """The FP32 model, stock, and stock with the speedups."""
    from megaplug_fast import plugin, upstream

    wide, stock, fast = (build(name, exact) for exact in (True, False, False))
    for weight, *others in zip(stock.parameters(), wide.parameters(), fast.parameters(), strict=True):
        for other in others:
            other.data.copy_(weight)
    for core_attention in upstream.core_attentions(wide):
        core_attention.forward = plain_attention
    for speedup in plugin.megaplug_speedups():
        speedup.install(fast)
    return wide, stock, fast


@pytest.mark.parametrize("name", ["qwen35_2b", "qwen35_35b_a3b_slice", "nemotron_3_nano_slice"])
def test_as_close_to_fp32_as_stock(name):
    gc.collect()  # the last case's models are in cycles
    stock, fast = errors(*with_one_set_of_weights(name))
    print(name, *(f"{kind}: stock {stock[kind]:.4f}, fast {fast[kind]:.4f}" for kind in stock), sep="\n  ")
    assert fast["all"] < 1.05 * stock["all"]
    assert all(fast[kind] < 1.3 * stock[kind] for kind in stock)  # the smallest kinds are a few hundred numbers
