"""Keep the ranks of one machine off the network.

Left alone, torch's store listens on every interface whatever MASTER_ADDR says, and asks for no password. NCCL listens
on the first interface that is not loopback, and gloo on the address of the machine's host name.
"""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Config
from core_hooks.launch.ranks import LOOPBACK, external_rank_variables, local_ranks


def is_one_machine(variables: Mapping[str, str]) -> bool:
    """Return whether all the ranks are on this machine, judging by the environment of one of them."""
    world_size = variables["WORLD_SIZE"]
    if "LOCAL_WORLD_SIZE" in variables:
        return variables["LOCAL_WORLD_SIZE"] == world_size
    if "SLURM_STEP_NUM_NODES" in variables and variables.get("SLURM_STEP_NUM_TASKS") == world_size:
        return variables["SLURM_STEP_NUM_NODES"] == "1"
    return world_size == "1" or variables["MASTER_ADDR"] in (LOOPBACK, "localhost")


@contextlib.contextmanager
def rendezvous_on_loopback() -> Iterator[None]:
    """Every rank enters this before `init_process_group`. It does nothing where there are several machines."""
    with contextlib.ExitStack() as stack:
        if is_one_machine(os.environ):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # Otherwise torchrun has opened the store.
                os.environ["MASTER_ADDR"] = LOOPBACK
                if os.environ["RANK"] == "0":
                    stack.enter_context(_serving_the_store(int(os.environ["MASTER_PORT"])))
        yield


def script_rendezvous(config: Config) -> contextlib.AbstractContextManager[None]:
    """Do the same around Bridge's setup in a user's script, unless the script has its own process group or store."""
    import torch
    from megatron.bridge.utils.common_utils import get_world_size_safe

    has_own_store = config.inprocess_restart and config.inprocess_restart.enabled
    if torch.distributed.is_initialized() or has_own_store:
        return contextlib.nullcontext()
    variables = local_ranks(1)[0] if get_world_size_safe() == 1 else external_rank_variables()
    if not (variables and is_one_machine({**variables, **os.environ})):
        return contextlib.nullcontext()
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.setdefault(name, variables[name])
    return rendezvous_on_loopback()


@contextlib.contextmanager
def _serving_the_store(port: int) -> Iterator[None]:
    """`init_process_group` joins a multi-tenant store that this process serves on its port, and opens no other."""
    from torch.distributed import TCPStore

    try:
        listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise MegaplugError(f"The ranks cannot meet at {LOOPBACK}:{port}: {cause}. Set another MASTER_PORT.") from None
    port = listener.getsockname()[1]  # A lone rank may ask for port 0, and then the kernel picks one.
    os.environ["MASTER_PORT"] = str(port)
    store = TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    try:
        yield
    finally:
        del store  # The server ends with its last tenant.
