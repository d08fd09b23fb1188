"""Import Megatron once, then fork the ranks of each job that arrives on stdin, as the host does."""

import faulthandler
import gc
import json
import os
import pkgutil
import socket
import sys
import tempfile
from pathlib import Path

import megaplug_cpu


def rank_main(rank, ranks, port, target, arguments, folder):
    faulthandler.dump_traceback_later(240, exit=True)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    result = pkgutil.resolve_name(target)(**arguments)
    Path(folder, str(rank)).write_text(json.dumps(result))


def run(target, ranks, arguments):
    from torch import multiprocessing

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        try:
            multiprocessing.start_processes(
                rank_main, (ranks, port, target, arguments, folder), nprocs=ranks, start_method="fork"
            )
        except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException) as error:
            return str(error), None
        return None, [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    megaplug_cpu.activate()
    import megatron.bridge.perf_recipes
    import megatron.bridge.recipes
    import megatron.bridge.training.finetune
    import megatron.bridge.training.gpt_step

    megatron.bridge.training.initialize.compile_helpers = lambda: None  # the wheel has no Makefile
    gc.freeze()
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
