"""The first gradients of the benchmark's three models: with the speedups they are as close to FP32 as stock's."""

import importlib
import os
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.gpu

LENGTHS = [1, 3, 63, 64, 65, 129, *[211] * 7, 246]
OFFSETS = [0, *accumulate(LENGTHS)]
ROWS = 8  # much of the error is tokens that go to other experts than in FP32, and one row has too few of them


def build(name, exact):
    """Stock with every fusion in BF16, or the reference kernels in FP32."""
    import torch
    from megatron.bridge import AutoBridge
    from megatron.core.transformer.enums import AttnBackend

    from core_hooks import upstream
    from core_hooks.launch.ranks import free_port

    os.environ.setdefault("MASTER_PORT", str(free_port()))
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
    upstream.supply_missing_apex()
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


def gradients(chunk):
    import torch
    from megatron.core.packed_seq_params import PackedSeqParams

    torch.manual_seed(1)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].cuda()
    mask, offsets = (positions >= 80).float(), torch.tensor(OFFSETS, dtype=torch.int32, device="cuda")
    longest = {"max_seqlen_q": max(LENGTHS), "max_seqlen_kv": max(LENGTHS)}
    for weight in chunk.parameters():  # what Core's data-parallel wrapper would do
        weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight, dtype=torch.float32), False
    for tokens, labels in torch.randint(40_000, (ROWS, 2, 1, OFFSETS[-1]), device="cuda"):
        packing = PackedSeqParams("thd", offsets, offsets, total_tokens=OFFSETS[-1], **longest)
        losses = chunk(tokens, positions, None, labels=labels, loss_mask=mask, packed_seq_params=packing)
        (losses * mask).sum().backward()
        for weight in chunk.parameters():
            is_left = not weight.grad_added_to_main_grad or getattr(weight, "zero_out_wgrad", False)
            if weight.grad is not None and is_left:
                weight.main_grad += weight.grad
            weight.grad = None
    return {name: weight.main_grad for name, weight in chunk.named_parameters()}


def errors(found, exact):
    """Relative, for each kind of parameter over all the layers, and for the whole gradient."""
    sums = {}
    for name, wanted in exact.items():
        pair = float((found[name] - wanted).square().sum()), float(wanted.square().sum())
        for kind in ("".join(letter for letter in name if not letter.isdigit()), "all"):
            sums[kind] = [a + b for a, b in zip(sums.get(kind, (0, 0)), pair, strict=True)]
    return {kind: (wrong / size) ** 0.5 for kind, (wrong, size) in sums.items()}


@pytest.mark.parametrize("name", ["qwen35_2b", "qwen35_35b_a3b_slice", "nemotron_3_nano_slice"])
def test_as_close_to_fp32_as_stock(name):
    from megaplug_fast import plugin, upstream

    chunk, wide = build(name, exact=False), build(name, exact=True)
    for narrow, weight in zip(chunk.parameters(), wide.parameters(), strict=True):
        weight.data.copy_(narrow)
    for attention in upstream.self_attentions(wide):
        attention.core_attention.forward = plain_attention
    exact = gradients(wide)
    stock = errors(gradients(chunk), exact)
    for speedup in plugin.megaplug_speedups():
        speedup.install(chunk)
    fast = errors(gradients(chunk), exact)
    print(name, *(f"{kind}: stock {stock[kind]:.4f}, fast {fast[kind]:.4f}" for kind in stock), sep="\n  ")
    assert fast["all"] < 1.05 * stock["all"]
    assert all(fast[kind] < 1.3 * stock[kind] for kind in stock)  # the smallest kinds are a few hundred numbers
