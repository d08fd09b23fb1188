"""Activation cannot be undone, so Megatron runs in the server's copies."""

import functools
from pathlib import Path

import pytest

WORKER = Path(__file__).parent / "worker"


@pytest.fixture(scope="session")
def job(megaplug):
    """`job("module:function", ranks=2, **arguments)` runs a function from worker/, and returns each rank's result."""

    def run(target, ranks=1, **arguments):
        module, function = target.split(":")
        return megaplug.call(WORKER / f"{module}.py", function, on_ranks=ranks, **arguments)

    return run


@pytest.fixture(scope="session")
def weights(job, tmp_path_factory):
    """`weights(name)` is a Hugging Face folder that holds one of worker/models.py's models."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        job("models:save", name=name, folder=folder)
        return folder

    return save
