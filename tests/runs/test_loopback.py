"""On one machine nothing listens beyond loopback. psutil reads the sockets of this test's own processes from /proc."""

import contextlib
import ipaddress
import runpy
import socket
import threading
from pathlib import Path

import psutil
import pytest

from core_hooks.launch.loopback import is_one_machine
from core_hooks.launch.ranks import free_port
from core_hooks.testing import Conformance

SUPPORT = Path(__file__).parents[1] / "support"
TINY, SHORT = "qwen35_tiny_sft_thd_config", ("train.train_iters=2", "validation.eval_iters=0")


@contextlib.contextmanager
def listening_only_on_loopback():
    """It also fails if it saw nothing listen, and so cannot pass by looking in the wrong place."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.01):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):  # it has just ended
                    seen.update(each.laddr for each in process.net_connections("tcp") if each.status == "LISTEN")

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
    assert seen
    assert [address for address in seen if not ipaddress.ip_address(address.ip).is_loopback] == []


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "ranks"), [("cpu", 2), ("as_gpu", 1), ("as_gpu", 2)])
def test_run(small, platform, ranks):
    with listening_only_on_loopback():
        small.finish(*SHORT, *(small.started if platform == "as_gpu" else ()), "--nproc", ranks)


@pytest.mark.slow
def test_export_and_train(megaplug, tmp_path):
    from megaplug_qwen35.recipes.workloads import SAMPLE

    run = megaplug.train(TINY, *SHORT)
    with listening_only_on_loopback():
        assert megaplug("export", run.path, "--out", tmp_path / "base").status == 0
    with listening_only_on_loopback():
        result = megaplug("train", tmp_path / "base", SAMPLE / "sums.jsonl", *SHORT, "--out", tmp_path / "run")
        assert result.status == 0, result.stderr


@pytest.mark.slow
def test_rehearse(megaplug):
    with listening_only_on_loopback():
        assert megaplug("rehearse", TINY).status == 0


@pytest.mark.slow
def test_the_conformance_kit():
    with listening_only_on_loopback(), Conformance() as kit:
        kit.train(TINY, SHORT)


def run_example(out):
    """No launcher has set this process's variables."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_script.py"))
    example["main"](out, TINY, example["SAMPLE"], *SHORT)


@pytest.mark.slow
def test_a_script_that_loads_a_recipe(megaplug, tmp_path):
    with listening_only_on_loopback():
        megaplug.call(__file__, "run_example", out=tmp_path)


@pytest.mark.slow
def test_the_tasks_of_a_slurm_step_on_one_node(megaplug, small):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    step["MASTER_PORT"] = str(free_port())
    tasks = [step | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)} for task in range(2)]
    words = ["run", *small.words, *SHORT, "--out", small.out]
    with listening_only_on_loopback():
        statuses, errors = megaplug.call(SUPPORT / "outside_launcher.py", "start", words=words, environments=tasks)
    assert statuses == [0, 0], errors


def test_a_port_that_is_taken_is_named(small):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = small(env={"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": str(port)}).error()
    assert f"cannot meet at 127.0.0.1:{port}" in error and "MASTER_PORT" in error


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("WORLD_SIZE=8 LOCAL_WORLD_SIZE=8 MASTER_ADDR=node0", True),
        ("WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_ADDR=localhost", False),
        ("WORLD_SIZE=8 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=1 MASTER_ADDR=node0", True),
        ("WORLD_SIZE=16 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2 MASTER_ADDR=localhost", False),
        ("WORLD_SIZE=16 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=1 MASTER_ADDR=node0", False),
        ("WORLD_SIZE=1 MASTER_ADDR=node0", True),
        ("WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", True),
        ("WORLD_SIZE=2 MASTER_ADDR=node0", False),
    ],
)
def test_ranks_on_several_machines_are_left_to_reach_each_other(variables, expected):
    assert is_one_machine(dict(each.split("=") for each in variables.split())) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_ranks(small_on_gpus, ranks):
    """A lone rank has none of the variables that ranks get in order to share a card."""
    sharing = ("--nproc", 2, "--share-gpus") if ranks > 1 else ()
    with listening_only_on_loopback() as seen:
        small_on_gpus.finish("attention.softmax=auto", *SHORT, *sharing)
    assert len(seen) > 1, "the store, and the sockets of NCCL and gloo"
