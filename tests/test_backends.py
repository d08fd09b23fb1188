"""`auto` avoids the known-bad combinations, and naming one is refused."""

from pathlib import Path

import pytest

CHOICES = Path(__file__).parent / "support/choices.py"
NO_TILELANG = {"tilelang": None}
PADDED = "dataset.enable_offline_packing=false"


@pytest.fixture
def choose(megaplug):
    def call(versions, *overrides, hardware="h100"):
        return megaplug.call(CHOICES, "choose", hardware=hardware, versions=versions, overrides=overrides)

    return call


def test_the_best_backends_win_when_everything_is_there(choose):
    chosen = choose({})
    assert (chosen["attention.gdn"]["name"], chosen["attention.softmax"]["name"]) == ("flash_qla", "fused")


def test_old_cudnn_on_hopper(choose):
    old = {"cudnn": "9.17.1"}
    assert choose(old)["attention.softmax"]["name"] == "flash"
    assert "cuDNN before 9.18" in choose(old)["attention.softmax"]["reason"]
    for name in ("fused", "te_auto"):
        assert "cuDNN before 9.18 (this is 9.17.1)" in choose(old, f"attention.softmax={name}")
    assert "No candidate for attention.softmax" in choose(
        old | dict.fromkeys(["flash-attn", "flash-attn-3", "flash-attn-4"])
    )


@pytest.mark.parametrize(
    ("version", "hardware", "overrides"), [("9.18.0", "h100", []), ("9.17.1", "b200", []), ("9.17.1", "h100", [PADDED])]
)
def test_cudnn_is_fine_elsewhere(choose, version, hardware, overrides):
    assert choose({"cudnn": version}, *overrides, hardware=hardware)["attention.softmax"]["name"] == "fused"


@pytest.mark.parametrize("triton", ["3.4.0", "3.4.0a0+git1", "3.7.0"])
def test_fla_with_a_faulty_triton(choose, triton):
    versions = {"triton": triton, **NO_TILELANG}
    assert choose(versions)["attention.gdn"]["name"] == "transformer_engine"
    assert "gradients are wrong with Triton" in choose(versions, "attention.gdn=fla")


@pytest.mark.parametrize(
    ("versions", "hardware"),
    [
        ({"triton": "3.3.1", **NO_TILELANG}, "h100"),
        ({"triton": "3.7.1", **NO_TILELANG}, "h100"),
        ({"triton": "3.6.0", "flash-qla": None}, "h100"),
        ({"triton": "3.6.0", **NO_TILELANG}, "a100"),
    ],
)
def test_fla_is_fine_elsewhere(choose, versions, hardware):
    assert choose(versions, hardware=hardware)["attention.gdn"]["name"] == "fla"


def test_old_core_takes_only_padded_rows(choose):
    old = {"megatron-core": "0.17.1"}
    assert "only from Megatron-Core 0.18 on" in choose(old)
    assert "only from Megatron-Core 0.18 on" in choose(old, "attention.gdn=reference")
    assert choose(old, PADDED)["attention.gdn"]["name"] == "flash_qla"


def test_flash_qla_needs_its_head_size(choose):
    assert "heads of size 128" in choose({}, "attention.gdn=flash_qla", "model.linear_key_head_dim=64")
