"""Have every process name the same assembler in Triton's cache keys.

torch.compile points Triton at torch's own ptxas when it first builds a kernel, and Triton remembers the version that it
saw first. A job and a rank would thus file one kernel under two keys.
"""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path


def settle_ptxas() -> None:
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and (ptxas := Path(torch.origin).parent / "bin/ptxas").is_file():
        os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))
    if backend := sys.modules.get("triton.backends.nvidia.compiler"):
        with contextlib.suppress(AttributeError):  # another release; the run then reports what it compiled
            backend.get_ptxas_version.cache_clear()
            backend.CUDABackend.hash.cache_clear()
