"""Work out the torch.distributed variables of a rank, whether torchrun, srun or megaplug starts it."""

import contextlib
import itertools
import os
import re
from collections.abc import Mapping

from core_hooks.api.errors import MegaplugError

LOOPBACK = "127.0.0.1"
_PORTS = range(10000, 32768)
_PORT_ATTEMPTS = itertools.count()


def external_rank_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str] | None:
    """Return this process's torch.distributed variables if another launcher started it as a rank, and else None."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return _torchrun_variables(environment)
    return _srun_variables(environment)


def _torchrun_variables(environment: Mapping[str, str]) -> dict[str, str] | None:
    """Complete the variables that torchrun, or a launcher that imitates it, has set."""
    is_single_rank = environment["WORLD_SIZE"] == "1"
    in_slurm = "SLURM_PROCID" in environment or "SLURM_JOB_ID" in environment
    # enroot's Slurm hook sets RANK and WORLD_SIZE in a one-task shell too, but never torchrun's GROUP_RANK.
    if in_slurm and is_single_rank and "GROUP_RANK" not in environment:
        return None
    defaults = {
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "GROUP_RANK": environment.get("SLURM_NODEID", "0"),
    }
    if is_single_rank:
        defaults |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
    variables = {**defaults, **environment}
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in variables]
    if missing:
        raise MegaplugError(
            f"RANK is set but {' and '.join(missing)} is not. On one machine, unset RANK. On several, use torchrun."
        )
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
    return {name: variables[name] for name in names}


def _srun_variables(environment: Mapping[str, str]) -> dict[str, str] | None:
    tasks = environment.get("SLURM_STEP_NUM_TASKS")
    # sbatch sets SLURM_PROCID and SLURM_NTASKS in the batch script too, so those count only inside a job step.
    is_in_step = "SLURM_STEP_ID" in environment and "SLURM_LOCALID" in environment
    if not tasks:
        tasks = environment.get("SLURM_NTASKS") if is_in_step else None
    # A step of one task, such as `srun --pty bash`, is a place to launch ranks from.
    if "SLURM_PROCID" not in environment or tasks in (None, "1"):
        return None
    nodes = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_NODELIST", LOOPBACK)
    # Every rank of the step derives the same port from these.
    port_seed = int(environment.get("SLURM_JOB_ID", "0")) + int(environment.get("SLURM_STEP_ID", "0"))
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "GROUP_RANK": environment.get("SLURM_NODEID", "0"),
        "MASTER_ADDR": environment.get("MASTER_ADDR") or first_node(nodes),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(15000 + port_seed % 10000),
    }


def gpu_index(local_rank: int, visible: int, environment: Mapping[str, str] = os.environ) -> int:
    """Return the index of a rank's GPU among the `visible` ones. With `srun --gpus-per-task` it sees only its own."""
    is_bound = "SLURM_GPUS_PER_TASK" in environment or visible == 1
    if is_bound and "TORCHELASTIC_RUN_ID" not in environment:
        return local_rank % visible
    if local_rank >= visible:
        raise MegaplugError(
            f"Local rank {local_rank} has no GPU: it sees only {visible}. Start one rank for each GPU of a node."
        )
    return local_rank


def local_ranks(count: int) -> list[dict[str, str]]:
    """Return the variables of each of `count` ranks on this machine, as torchrun would set them."""
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port()), "GROUP_RANK": "0"}
    shared["WORLD_SIZE"] = shared["LOCAL_WORLD_SIZE"] = str(count)
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if count > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    shared |= {name: value for name, value in defaults.items() if name not in os.environ}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def assign_gpus(ranks: list[dict[str, str]], gpu_count: int) -> list[dict[str, str]]:
    """Assign the ranks to GPUs in turn, if there are more ranks than GPUs.

    NCCL refuses two ranks of one node on the same GPU, so each rank then poses as a node of its own.
    """
    if len(ranks) <= gpu_count:
        return ranks
    loopback = {
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MAX_NCHANNELS": "1",
    }
    return [
        variables | loopback | {"LOCAL_RANK": str(rank % gpu_count), "NCCL_HOSTID": f"megaplug-rank-{rank}"}
        for rank, variables in enumerate(ranks)
    ]


def first_node(nodes: str) -> str:
    """Return the first node of a Slurm node list: "gpu[03-05,09]-ib,login" gives "gpu03-ib"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def free_port() -> int:
    """Return a port that should stay free until rank 0 listens on it.

    It lies below the kernel's ephemeral ports, and two launchers begin their searches at different ones.
    """
    import socket

    for _ in _PORTS:
        port = _PORTS[(os.getpid() + 7919 * next(_PORT_ATTEMPTS)) % len(_PORTS)]
        with contextlib.suppress(OSError), socket.socket() as listener:
            listener.bind((LOOPBACK, port))
            return port
    raise MegaplugError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free on this machine. Free one.")
