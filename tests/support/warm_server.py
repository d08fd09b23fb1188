"""Imports Bridge once, on the CPU platform or with WARM_ON_GPU for a GPU, and forks for each request.

An import costs more than a test.
"""

import contextlib
import gc
import json
import os
import pkgutil
import runpy
import signal
import sys
import traceback
from pathlib import Path

import megaplug_cpu


def forked(function, stdout, stderr):
    """Run `function` in a child with those descriptors as its output, and return its exit status."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        for number, target in enumerate([os.dup(stdout), os.dup(stderr)], start=1):
            os.dup2(target, number)
        status = function() or 0
    except SystemExit as stop:
        status = stop.code
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def command(request):
    """The real command line. Only the way that its workers start differs: by fork, not exec."""
    from core_hooks.cli import main
    from core_hooks.launch import process, worker

    def start_worker(arguments, log, variables):
        def work():
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.environ.update(variables)
            os.dup2(2, 1)
            os.dup2(log.fileno(), 2)
            worker.main(*arguments)

        return process.Forked(work)

    process.start_worker = start_worker
    return main(request["words"])


def call(request):
    sys.path.insert(0, request["folder"])
    result = pkgutil.resolve_name(request["target"])(**request["arguments"])
    Path(request["result"]).write_text(json.dumps(result))


def serve(request):
    def work():
        os.chdir(request["cwd"])
        os.environ.update(request["env"])
        return command(request) if "words" in request else call(request)

    with Path(request["stdout"]).open("w") as stdout, Path(request["stderr"]).open("w") as stderr:
        return forked(work, stdout.fileno(), stderr.fileno())


def importing_for(gpu):
    if gpu:
        return runpy.run_path(str(Path(__file__).with_name("before_cuda.py")))["answering_for_the_card"]()
    megaplug_cpu.activate()
    return contextlib.nullcontext()


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with importing_for(gpu=bool(os.environ.get("WARM_ON_GPU"))):
        import hydra.core.override_parser.overrides_parser  # noqa: F401
        import megatron.bridge.training.gpt_step
        import megatron.bridge.training.pretrain  # noqa: F401

    gc.freeze()
    for line in sys.stdin:
        print(serve(json.loads(line)), file=replies, flush=True)


if __name__ == "__main__":
    main()
