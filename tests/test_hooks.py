"""Every hook changes what really runs, and only in the runs that name it."""

import json
import math
from pathlib import Path

import pytest

PLUGIN = ("--plugin", Path(__file__).parent / "support/outsider.py", "checkpoint.save=null")
EP2 = "model.expert_model_parallel_size=2"


@pytest.fixture(scope="module")
def train(megaplug, tmp_path_factory):
    def run(*words):
        folder = tmp_path_factory.mktemp("outside")
        result = megaplug("run", "outside", *PLUGIN, *words, "--out", folder / "run", env={"TRIPS": str(folder / "t")})
        assert result.status == 0, result.stderr
        lines = lambda file: [json.loads(line) for line in file.read_text().splitlines()]  # noqa: E731
        metrics = lines(folder / "run/metrics.jsonl")
        return {
            **{name: [row[name] for row in metrics] for name in metrics[0]},
            **json.loads((folder / "run/manifest.json").read_text()),
            "trips": [lines(file) for file in sorted(folder.glob("t*"))],
        }

    return run


@pytest.fixture(scope="module")
def stock(train):
    return train(EP2)


def test_the_recipe_and_the_dataset_decide_what_is_learned(stock):
    assert (stock["tokens"], stock["supervised_tokens"]) == ([32, 32], [10, 10])
    assert stock["data"]["fingerprint"] == {"rule": "n + 1"}
    assert {stock["components"][slot]["plugin"] for slot in ("model", "dataset")} == {stock["plugin"]} == {"outsider"}


def test_the_model_provider_decides_the_architecture(train, stock):
    assert stock["loss"][0] == pytest.approx(math.log(128), abs=0.7)
    assert train("model=wide")["loss"][0] == pytest.approx(math.log(4096), abs=0.7)


def test_auto_never_picks_an_outsiders_component(stock):
    assert stock["kernels"]["dispatcher"] == ["MoEAlltoAllTokenDispatcher"]
    assert stock["components"]["attention.softmax"]["plugin"] == "cpu"
    assert stock["trips"] == []


def test_an_attention_backend_is_in_the_forward_pass(train, stock):
    muted = train(EP2, "attention.softmax=muted")
    assert abs(muted["loss"][0] - stock["loss"][0]) > 1e-3
    assert muted["kernels"]["attention.softmax"] == ["silence"]


def test_an_outside_dispatcher_carries_the_tokens_between_two_ranks(train, stock):
    carried = train(EP2, "dispatcher=courier")
    assert (carried["loss"], carried["grad_norm"]) == (stock["loss"], stock["grad_norm"])
    assert carried["kernels"]["dispatcher"] == ["Courier"]
    assert [len(trips) for trips in carried["trips"]] == [2, 2]
    for first, second in zip(*carried["trips"], strict=True):
        assert sum(first["sent"]) == sum(second["sent"]) == 16 * 2
        assert first["sent"][1] > 0 and second["sent"][0] > 0
        assert [first["arrived"], second["arrived"]] == [
            a + b for a, b in zip(first["sent"], second["sent"], strict=True)
        ]
    assert abs(train(EP2, "dispatcher=thief")["loss"][0] - stock["loss"][0]) > 1e-3


def test_allgather_computes_what_alltoall_does(train, stock):
    gathered = train(EP2, "dispatcher=allgather")
    assert gathered["kernels"]["dispatcher"] == ["MoEAllGatherTokenDispatcher"]
    assert gathered["grad_norm"] == pytest.approx(stock["grad_norm"], rel=1e-5)


def test_a_backend_may_not_change_the_checkpoint(megaplug, tmp_path):
    error = megaplug("run", "outside", *PLUGIN, "attention.softmax=growing", "--out", tmp_path).error()
    assert "attention.softmax=growing changed the model's parameters (extra)" in error
