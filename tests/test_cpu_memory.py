"""Offload is held to the memory that the job may use, which can be far less than the node's."""

import pytest

from core_hooks import Hardware, Machine
from core_hooks.estimate.node import cpu_memory_gib
from core_hooks.stack import cpu_memory

GIB = 2**30


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": GIB, "slurm/job_7/step_0/memory.max": "max"}),
        ("5:cpu,cpuacct:/other\n4:memory:/docker/ab12", {"memory/memory.limit_in_bytes": GIB, "other/memory.max": 1}),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": GIB}),
    ],
    ids=["container", "slurm", "container with cgroups 1", "slurm with cgroups 1"],
)
def test_the_lowest_limit_above_the_process_holds(monkeypatch, tmp_path, own, limits):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cpu_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cpu_memory, "_CGROUP_ROOT", tmp_path)
    assert cpu_memory_gib(Machine(Hardware.parse("h100"), lambda package: None)) == 1
