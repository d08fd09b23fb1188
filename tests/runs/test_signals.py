"""SIGTERM and Ctrl-C."""

import signal
import subprocess
import sys
import time

import psutil
import pytest


def test_a_signal_saves_the_step_and_the_run_goes_on_from_it(small, unbroken):
    result = small(at="^step", count=1, do="SIGTERM")
    assert (result.status, small.steps) == (143, [1]), result.stderr
    assert "step 1 is saved" in result.stderr and "The same command resumes" in result.stderr
    result = small(*small.started, at="^step", count=3, do="SIGINT")
    assert (result.status, small.steps) == (130, [1, 2, 3]), result.stderr
    result = small("dataset.num_workers=1", at="^step", count=3, do="term group")
    assert (result.status, small.steps) == (143, [1, 2, 3, 4, 5]), result.stderr
    result = small(at="^step", count=3, do="SIGINT SIGINT")  # the second does not wait
    assert (result.status, small.steps[-1]) == (130, 6), result.stderr
    assert not small.survivors()
    small.finish()
    assert small.lines == unbroken.lines
    assert [resume["step"] for resume in small.manifest["resumes"]] == [1, 3, 5, 6]


def test_all_ranks_stop_at_one_step(small, unbroken_pair):
    result = small(*small.started, "--nproc", 2, at="^step", count=3, do="SIGTERM", rank=1)
    assert (result.status, small.steps) == (143, [2, 3]), result.stderr
    assert small.lines == unbroken_pair.lines[:3]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_still_importing_ends_at_once(small, number):
    command = [sys.executable, "-m", "core_hooks", "run", *map(str, small.words), "--out", small.out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        assert "importing Megatron" in launcher.stderr.readline()
        for worker in psutil.Process(launcher.pid).children():
            (small.pids / str(worker.pid)).touch()
        launcher.send_signal(number)
        sent = time.monotonic()
        assert "Traceback" not in launcher.stderr.read()  # which ends when the worker has gone too
    assert time.monotonic() - sent < 5
    assert launcher.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert list(small.pids.iterdir()) and not small.survivors()
