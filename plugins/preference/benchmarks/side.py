"""One run of speed.py. It imports Bridge and then reads its job, so that it can import while another trains."""

import json
import os
import runpy
import socket
import sys

from core_hooks import this_machine

if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GROUP_RANK="0")
    if not this_machine().hardware.is_gpu:
        import megaplug_cpu

        megaplug_cpu.activate()
    import bridge_dpo

    if "words" in (job := json.load(sys.stdin)):
        sys.argv[1:] = job["words"]
        runpy.run_module("core_hooks", run_name="__main__")
    else:
        bridge_dpo.run(**job)
