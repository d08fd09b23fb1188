"""Each GPU backend against the reference, through Core's real GDN layer at head size 128."""

import os
from itertools import accumulate
from types import SimpleNamespace

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda_platform")]

# Empty segments first, inside and last; lengths around a chunk of 64; 8,192 tokens in all.
LENGTHS = [0, 1, 3, 63, 0, 0, 64, 65, *[211] * 30, 1666, 0]
# BF16 keeps 8 bits. A lost boundary gives errors of 0.1 and more, as the last test shows.
TOLERANCE = 0.02


def gdn_layer(backend, fused):
    import torch
    from megatron.bridge import AutoBridge

    from core_hooks import this_machine
    from megaplug_qwen35 import model, upstream
    from megaplug_qwen35.gdn.backends import backends

    os.environ.setdefault("MASTER_PORT", "0")
    shape = model.text_config("qwen35_2b")
    shape.num_hidden_layers, shape.layer_types, shape.vocab_size = 1, ["linear_attention"], 128
    shape.mtp_num_hidden_layers = 0
    bridge = AutoBridge.from_hf_config(shape)
    dataset = SimpleNamespace(enable_offline_packing=True)
    config = SimpleNamespace(model=bridge.get_model_config(), dataset=dataset, mixed_precision=None)
    config.model.gradient_accumulation_fusion = False
    config.model.gdn_pre_gated_delta_rule_fusion = config.model.gdn_gated_output_norm_fusion = fused
    record = next(record for record in backends() if record.name == backend)
    if reason := record.unavailable(this_machine(), config):
        pytest.skip(reason)
    record.configure(config)
    (chunk,) = bridge.get_model(config.model, load_weights=False, wrap_with_ddp=False, mixed_precision_wrapper=None)
    record.install(chunk)
    (layer,) = upstream.gdn_layers(chunk)
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in sorted(layer.named_parameters()):
            weight.normal_(std=0.3 if "conv" in name else 0.02)
        layer.A_log.uniform_(-5, 1)  # from a state that lasts for chunks to one that lasts for a token
    return layer


def outputs_and_gradients(layer, lengths):
    import torch
    from megatron.core.packed_seq_params import PackedSeqParams

    torch.manual_seed(1)
    hidden, upstream_gradient = torch.randn(2, sum(lengths), 1, 2048, device="cuda", dtype=torch.bfloat16)
    hidden.requires_grad_()
    offsets = torch.tensor([0, *accumulate(lengths)], device="cuda", dtype=torch.int32)
    packing = PackedSeqParams("thd", offsets, offsets.clone(), total_tokens=sum(lengths))
    output, _ = layer(hidden, None, packed_seq_params=packing)
    output.backward(upstream_gradient)
    results = {"output": output, "input": hidden.grad} | {name: w.grad for name, w in layer.named_parameters()}
    return {name: value.detach().float() for name, value in results.items()}


def errors(ours, expected):
    assert ours.keys() == expected.keys()
    return {name: float((ours[name] - expected[name]).norm() / expected[name].norm()) for name in expected}


@pytest.fixture(scope="module")
def expected():
    return outputs_and_gradients(gdn_layer("reference", False), LENGTHS)


@pytest.mark.parametrize(
    ("backend", "fused"), [("flash_qla", True), ("flash_qla", False), ("fla", True), ("transformer_engine", True)]
)
def test_outputs_and_all_gradients_match_the_reference(expected, backend, fused):
    found = errors(outputs_and_gradients(gdn_layer(backend, fused), LENGTHS), expected)
    print(backend, fused, {name: round(error, 4) for name, error in found.items()})
    assert all(error < TOLERANCE for error in found.values()), found


def test_the_tolerance_would_show_lost_boundaries(expected):
    found = errors(outputs_and_gradients(gdn_layer("reference", False), [sum(LENGTHS)]), expected)
    assert found["output"] > 5 * TOLERANCE, found
