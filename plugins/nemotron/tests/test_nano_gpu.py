"""mamba-ssm against the reference, through Core's real Mamba layer at Nano's sizes in BF16."""

import os
from itertools import accumulate
from types import SimpleNamespace

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda_platform")]

# Empty samples first, inside and last; shorter than the convolution; around a chunk of 128; 8,192 tokens in all.
LENGTHS = [0, 1, 3, 127, 0, 0, 128, 129, 124, 256, *[211] * 28, 1516, 0]
# BF16 keeps 8 bits. The per-head gradients are long sums of terms that nearly cancel, and so are less exact.
TOLERANCE = 0.02
PER_HEAD = {"A_log": 0.06, "dt_bias": 0.06}


def mamba_model(backend):
    import torch
    from megatron.bridge import AutoBridge

    from core_hooks import this_machine
    from megaplug_nemotron import model, upstream
    from megaplug_nemotron.mamba.backends import backends

    os.environ.setdefault("MASTER_PORT", "0")
    bridge = AutoBridge.from_hf_config(model.hf_config("nemotron_3_nano", hybrid_override_pattern="M", vocab_size=128))
    config = SimpleNamespace(model=bridge.get_model_config())
    config.model.gradient_accumulation_fusion = False
    record = next(record for record in backends() if record.name == backend)
    if reason := record.unavailable(this_machine(), config):
        pytest.skip(reason)
    record.configure(config)
    (chunk,) = bridge.get_model(config.model, load_weights=False, wrap_with_ddp=False, mixed_precision_wrapper=None)
    names = list(chunk.state_dict())
    record.install(chunk)
    assert list(chunk.state_dict()) == names
    (layer,) = upstream.mamba_layers(chunk.bfloat16())  # as in training, where A_log and D are cast too
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in sorted(layer.named_parameters()):
            weight.normal_(mean=float("norm" in name), std=0.3 if "conv" in name else 0.02)
        layer.D.uniform_(0.5, 1.5)
        layer.dt_bias.uniform_(-4, -1)
        layer.A_log.uniform_(-3, 2)  # from a state that lasts for chunks to one that lasts for a token
    return layer, lambda: record.kernels(chunk)


def outputs_and_gradients(layer, lengths):
    import torch
    from megatron.core.packed_seq_params import PackedSeqParams

    torch.manual_seed(1)
    hidden, pull = torch.randn(2, sum(lengths), 1, 2688, device="cuda", dtype=torch.bfloat16)
    hidden.requires_grad_()
    offsets = torch.tensor([0, *accumulate(lengths)], device="cuda", dtype=torch.int32)
    layer.zero_grad()
    output, _ = layer(hidden, packed_seq_params=PackedSeqParams("thd", offsets, offsets, total_tokens=sum(lengths)))
    output.backward(pull)
    results = {"output": output, "input": hidden.grad} | {name: w.grad for name, w in layer.named_parameters()}
    return {name: value.detach().float() for name, value in results.items()}


def errors(ours, expected):
    assert ours.keys() == expected.keys()
    found = {name: float((ours[name] - expected[name]).norm() / expected[name].norm()) for name in expected}
    # A convolution that crosses a boundary spoils only three tokens a sample, which an average would hide.
    per_token = (ours["output"] - expected["output"]).norm(dim=-1) / expected["output"].norm(dim=-1)
    found["worst token"] = float(per_token.max())
    print({name: round(error, 4) for name, error in found.items()})
    return found


@pytest.fixture(scope="module")
def expected():
    return outputs_and_gradients(mamba_model("reference")[0], LENGTHS)


def test_outputs_and_all_gradients_match_the_reference(expected):
    layer, kernels = mamba_model("mamba_ssm")
    assert kernels() == []
    found = errors(outputs_and_gradients(layer, LENGTHS), expected)
    limits = dict.fromkeys(found, TOLERANCE) | PER_HEAD | {"worst token": 0.05}
    assert all(found[name] < limit for name, limit in limits.items()), found
    assert "mamba-ssm chunked scan" in kernels()


def test_the_tolerance_would_show_lost_boundaries(expected):
    found = errors(outputs_and_gradients(mamba_model("mamba_ssm")[0], [sum(LENGTHS)]), expected)
    assert found["output"] > 3 * TOLERANCE and found["worst token"] > 0.5, found
