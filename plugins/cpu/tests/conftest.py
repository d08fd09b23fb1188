"""Activation cannot be undone, so Megatron runs in one worker process, which forks the ranks of each job."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = Path(__file__).parent / "worker"


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """`job("module:function", ranks=2, **arguments)` runs a function from worker/, and returns each rank's result."""
    folder = tmp_path_factory.mktemp("jobs")
    # These come before any real ones on the path, and fail loudly: the platform has to hide what is installed.
    for name in ("transformer_engine", "transformer_engine_torch", "fla", "mamba_ssm", "apex"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the installed {name} was imported')")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    log = folder / "log.txt"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("a") as errors,
        subprocess.Popen(
            [sys.executable, WORKER / "serve.py"], cwd=folder, env=environment, stderr=errors, **pipes
        ) as worker,
    ):

        def run(target, ranks=1, **arguments):
            print(json.dumps([target, ranks, arguments], default=str), file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
            assert reply, f"The worker ended:\n{log.read_text()[-4000:]}"
            error, results = json.loads(reply)
            assert not error, f"{error}\nThe log is {log}"
            return results

        yield run


@pytest.fixture(scope="session")
def weights(job, tmp_path_factory):
    """`weights(name)` is a Hugging Face folder that holds one of worker/models.py's models."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        job("models:save", name=name, folder=folder)
        return folder

    return save
