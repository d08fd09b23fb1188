"""Declaring the platform is instant, and activating it is safe."""

import subprocess
import sys

import pytest

from core_hooks import Hardware, Machine
from megaplug_cpu import activation, loopback, plugin


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_declaring_the_records_imports_neither_torch_nor_megatron():
    result = python(
        "import sys, megaplug_cpu.plugin as p;"
        "print([r.name for r in (*p.megaplug_platforms(), *p.megaplug_attention_backends())],"
        "{'torch', 'megatron'} & set(sys.modules))"
    )
    assert result.stdout == "['cpu', 'reference'] set()\n"


def test_reference_attention_is_only_for_a_cpu():
    (backend,) = plugin.megaplug_attention_backends()
    assert backend.unavailable(Machine.described(Hardware.parse("cpu")), None) is None
    assert "platform=cpu" in backend.unavailable(Machine.described(Hardware.parse("h100")), None)


def test_activating_after_megatron_is_refused():
    result = python("import sys, megaplug_cpu; sys.modules['megatron.core'] = sys; megaplug_cpu.activate()")
    assert "MegaplugError: megatron.core was imported before the cpu platform was activated" in result.stderr


def test_activating_twice_patches_once(job):
    assert job("configs:activate_again") == [True]


def test_a_name_that_upstream_dropped_is_reported_with_its_reason(job):
    with pytest.raises(AssertionError, match="set_jit_fusion_options, needed for skipping the warm-up"):
        job("configs:lose_a_seam")


@pytest.mark.parametrize(
    ("environment", "interfaces"),
    [
        ({"MASTER_ADDR": "127.0.0.1"}, {"lo", "lo0"}),
        ({"MASTER_ADDR": "localhost"}, {"lo", "lo0"}),
        ({"MASTER_ADDR": "node-3"}, {None}),
        ({"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "eth1"}, {"eth1"}),
    ],
)
def test_gloo_stays_on_loopback_when_the_master_does(monkeypatch, environment, interfaces):
    environment = dict(environment)
    monkeypatch.setattr(activation.os, "environ", environment)
    loopback.keep_gloo_on_loopback()
    assert environment.get("GLOO_SOCKET_IFNAME") in interfaces
