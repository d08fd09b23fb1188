"""Estimate what a job needs of each node's CPU memory."""

import math

from core_hooks.api.machine import Machine
from core_hooks.estimate.job import Job
from core_hooks.estimate.memory.estimate import GIB, offloaded_gib_per_rank
from core_hooks.estimate.speed.cards import gpu_spec
from core_hooks.stack.cpu_memory import cpu_memory_bytes


def ranks_per_node(machine: Machine, world_size: int) -> int:
    """Count the ranks on one node. A described machine is assumed to consist of the usual servers for its GPU."""
    gpus = gpu_spec(machine.hardware).gpus_per_node if machine.is_described else machine.hardware.count
    return min(world_size, gpus)


def offloaded_gib_per_node(job: Job, machine: Machine) -> float:
    """Return the CPU memory that offload takes on one node."""
    return offloaded_gib_per_rank(job) * ranks_per_node(machine, job.parallel.world)


def cpu_memory_gib(machine: Machine) -> float:
    """Return the CPU memory that the job may use on one node. A described machine is assumed to have enough."""
    if machine.is_described:
        return math.inf
    return cpu_memory_bytes() / GIB
