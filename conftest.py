"""Skips the tests marked `gpu` on a machine without one."""

import shutil

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU")
