"""Run worker/against_bridge.py beside the real Bridge, and report each of its checks."""

import importlib.util
import re
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "worker/against_bridge.py"

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["megatron", "megaplug_cpu"])), reason="needs Megatron and megaplug-cpu"
)


@pytest.fixture(scope="module")
def results(megaplug, tmp_path_factory, tokenizer, cache_home):
    env = {"XDG_CACHE_HOME": str(cache_home), "TOKENIZER_FOLDER": str(tokenizer)}
    return megaplug.call(SCRIPT, "run_all", env, folder=tmp_path_factory.mktemp("bridge"))


@pytest.mark.parametrize("name", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE))
def test_against_bridge(results, name):
    assert results[name] is None, results[name]
