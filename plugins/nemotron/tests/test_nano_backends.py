"""When each Mamba backend refuses to run."""

from types import SimpleNamespace

import pytest
from packaging.version import Version

from core_hooks import Hardware, Machine
from megaplug_nemotron.mamba.backends import backends

INSTALLED = {"mamba-ssm": "2.3.1", "causal-conv1d": "1.5.0"}


def why_not(name, hardware="h100", packages=INSTALLED, **fields):
    machine = Machine(Hardware.parse(hardware), lambda each: Version(packages[each]) if each in packages else None)
    usual = {"deterministic_mode": False, "mamba_chunk_size": 128, "mamba_training_ssm_states_dtype": None}
    backend = next(each for each in backends() if each.name == name)
    return backend.unavailable(machine, SimpleNamespace(model=SimpleNamespace(**usual | fields)))


@pytest.mark.parametrize(
    ("situation", "cause"),
    [
        ({"hardware": "cpu"}, "NVIDIA GPU"),
        ({"packages": {}}, "mamba-ssm>=2.0 and causal-conv1d>=1.4"),
        ({"packages": INSTALLED | {"causal-conv1d": "1.3.0"}}, "needs causal-conv1d>=1.4"),
        ({"deterministic_mode": True}, "needs causal-conv1d>=1.6"),
        ({"mamba_chunk_size": 96}, "power of two"),
        ({"mamba_chunk_size": 8}, "from 16 up"),
    ],
)
def test_where_mamba_ssm_cannot_run_the_reference_can(situation, cause):
    assert why_not("mamba_ssm") is None
    reason = why_not("mamba_ssm", **situation)
    assert cause in reason and "attention.mamba=reference" in reason
    assert why_not("reference", **situation) is None


def test_the_reference_refuses_a_state_precision_that_it_would_ignore():
    assert "always FP32" in why_not("reference", mamba_training_ssm_states_dtype="bfloat16")


def test_an_override_that_would_bypass_the_backend_is_refused(megaplug):
    error = megaplug("show", "nemotron_3_nano_tiny_sft_config", "model.use_mamba_mem_eff_path=false").error()
    assert "would not hold" in error and "attention.mamba=reference" in error
