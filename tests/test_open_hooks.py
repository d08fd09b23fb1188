"""Hardware, kinds of attention and kinds of layer that the host has never heard of."""

from pathlib import Path

import pytest

from core_hooks import Hardware, MegaplugError, verbs

FILE = Path(__file__).parent / "support/plugged.py"


def check(megaplug, *words, state=0):
    result = megaplug("check", *words, "--plugin", FILE, "--json", env={"KDA_STATE": str(state)})
    return result.json() if result.status == 0 else result.stdout


def test_the_gpus_are_listed_and_the_old_names_keep_their_meaning():
    rows = {row["name"]: row for row in verbs.list_entries("hardware", plugins=[FILE])}
    assert {name: rows[name]["capability"] for name in ("a100-40gb", "l40s", "rtx4090", "rtx5090", "t1000")} == {
        "a100-40gb": [8, 0],
        "l40s": [8, 9],
        "rtx4090": [8, 9],
        "rtx5090": [12, 0],
        "t1000": [8, 6],
    }
    assert Hardware.parse("a100:2") == Hardware("a100", 2, (8, 0), 79.2)


def test_a_redefined_gpu_is_listed_as_not_used(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from core_hooks import Gpu, hookimpl\n@hookimpl\ndef megaplug_hardware():\n"
        "    yield Gpu(name='h100', capability=(9, 0), memory_gib=90)\n"
    )
    rows = [row for row in verbs.list_entries("hardware", plugins=[file]) if "NOT USED" in row["summary"]]
    assert [(row["name"], row["plugin"]) for row in rows] == [("h100", "mine")]


def test_unknown_hardware_fails_its_recipe_and_not_its_plugin():
    assert {"on_l40s", "on_nothing"} <= {row["name"] for row in verbs.list_entries("recipes", plugins=[FILE])}
    with pytest.raises(MegaplugError, match=r"Unknown hardware 'l41s'\. Did you mean l40s\?"):
        verbs.show("on_nothing", plugins=[FILE])


def test_an_outsiders_layer_is_sized_on_an_outsiders_gpu(megaplug):
    small, large = (check(megaplug, "kda", "--on", "t1000:2", state=state) for state in (0, 2**20))
    assert (small["hardware"], small["memory"]["available"]) == ("t1000:2", 1.0)
    assert small["components"]["attention.kda"]["name"] == "chunked"
    model = megaplug.show("on_l40s", "--plugin", FILE)["config"]["model"]
    layers = model["hybrid_layer_pattern"].count("G")
    assert layers and large["memory"]["activations"] - small["memory"]["activations"] == pytest.approx(
        layers * 64 / 1024
    )
    assert small["memory"]["parameters"] > layers * model["hidden_size"] * (4096 + 1024)
    assert "Each GPU needs about" in check(megaplug, "kda", "--on", "t1000:2", state=2**26)


def test_an_outsiders_rules_get_remedies(megaplug):
    problems = check(megaplug, "on_l40s", "--on", "l40s:4", "-tp", "2", "-pp", "2")
    assert "KDA's heads (3) does not divide by TP 2. Set model.tensor_model_parallel_size to 1" in problems
    assert "Its layers share a state. Set model.pipeline_model_parallel_size to 1" in problems


def test_a_misspelt_kind(megaplug):
    error = megaplug("show", "kda", "attention.kdaa=chunked", "--plugin", FILE).error()
    assert "attention.kdaa is no kind of attention. Did you mean attention.kda?" in error


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("megaplug_qwen35.modle:model_config", "there is no module megaplug_qwen35.modle"),
        ("megaplug_qwen35.model:model_confg", "has no model_confg. Did you mean model_config?"),
        ("json:load_s", "json has no load_s"),
        ("megaplug_qwen35.model:model_config", None),
    ],
)
def test_doctor_reports_a_lazy_target_that_does_not_exist(tmp_path, target, cause):
    (file := tmp_path / "typo.py").write_text(
        "from core_hooks import Recipe, hookimpl, lazy\n"
        f"@hookimpl\ndef megaplug_recipes():\n    yield Recipe(name='typo', build=lazy('{target}'))\n"
    )
    problems = verbs.doctor(quick=True, plugins=[file])["problems"]
    assert [cause in problem and "the build of typo" in problem for problem in problems] == ([True] if cause else [])
