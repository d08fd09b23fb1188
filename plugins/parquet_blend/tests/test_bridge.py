"""Run worker/against_bridge.py, which imports the real Bridge once, and report each of its checks."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "worker/against_bridge.py"

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["megatron", "megaplug_cpu"])), reason="needs Megatron and megaplug-cpu"
)


@pytest.fixture(scope="module")
def results(tmp_path_factory, tokenizer, cache_home):
    folder = tmp_path_factory.mktemp("bridge")
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, SCRIPT, tokenizer], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE))
def test_against_bridge(results, name):
    assert results[name] is None, results[name]
