"""Start vLLM's process, and exchange messages with it."""

import os
import subprocess
import tempfile
from multiprocessing import Pipe, current_process
from pathlib import Path
from typing import Any

import torch

from core_hooks import MegaplugError, own_cache_folder
from megaplug_rl.engines.memory import VLLM_CACHE_VARIABLE
from megaplug_rl.engines.vllm.environment import ENVIRONMENT

_SERVER = Path(__file__).with_name("server.py")
_LOG_LINES = 5

_NOT_INHERITED = (
    # These would have vLLM import the training stack's packages.
    *("PYTHONPATH", "PYTHONHOME", "LD_PRELOAD"),
    # These would have it join the trainer's process group.
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    # Sleep mode does not work with expandable segments.
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
)
_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    # These two would compile with nvcc at their first use, and `setup` does not install FlashInfer.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
_REQUIRED = {
    # The server reaches into the model, so the model must be in the server's own process.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # The engine has one rank, so nothing needs to listen beyond this machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class ServerProcess:
    """The kernel ends the process if this one dies. It starts to import vLLM at once, while the caller goes on."""

    def __init__(self, device: torch.device) -> None:
        python = ENVIRONMENT.python()
        if python is None:
            raise MegaplugError("vLLM is not installed on this machine. Run `megaplug setup --vllm`.")
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - It lasts until close.
        command = [python, "-P", str(_SERVER), str(theirs.fileno()), str(os.getpid())]
        try:
            self._process = subprocess.Popen(
                command,
                env=_variables(device),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                # Ctrl-C is for the trainer, which may still need the engine to finish its step.
                process_group=0,
            )
        except OSError as error:
            raise MegaplugError(f"Cannot start {python}: {error.strerror}. Check {ENVIRONMENT.variable}.") from None
        finally:
            theirs.close()
        # torch passes shared CPU memory between two processes only if they have the same key.
        self.send(bytes(current_process().authkey))

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the server's `Server`."""
        self.send((method, arguments))
        return self.receive()

    def send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            error, result = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if error and "out of memory" in error:
            raise MegaplugError(
                f"vLLM ran out of GPU memory. Give it a smaller cache, as in {VLLM_CACHE_VARIABLE}=4, "
                "or end any other process on that GPU."
            )
        if error:
            raise MegaplugError(f"vLLM failed ({error[:400]}). Mend that, or use the generator transformers.")
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _death(self) -> MegaplugError:
        status = self._process.wait()
        self._log.seek(0)
        last_lines = "".join(f"\n  {line[:300]}" for line in self._log.read().splitlines()[-_LOG_LINES:])
        return MegaplugError(
            f"vLLM's process ended with status {status}. Run `megaplug setup --vllm --force` if its install is broken, "
            f"or use the generator transformers.{last_lines}"
        )


def _variables(device: torch.device) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    variables = _DEFAULTS | {"VLLM_CACHE_ROOT": str(own_cache_folder("vllm"))} | inherited | _REQUIRED
    if device.type == "cuda":
        index = device.index or 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return variables
