"""An objective decides the loss in any layout, reports its metrics, and is guarded on resume."""

import json
import math
from pathlib import Path

import pytest

from core_hooks import verbs

PLUGIN = ("--plugin", Path(__file__).parents[1] / "support/plugged.py")
TINY = "qwen35_tiny_sft_thd_config"


def test_the_loss_the_metrics_and_the_guard(small, unbroken):
    small.finish(*PLUGIN, "objective=scaled", "objective.factor=3", "train.exit_interval=2")
    first, stock = small.lines[0], unbroken.lines[0]
    assert [first[name] for name in ("loss", "grad_norm", "plain", "half")] == pytest.approx(
        [3 * stock["loss"], 3 * stock["grad_norm"], stock["loss"], 0.5], rel=1e-5
    )
    validation = small.lines[1]["validation"]
    assert validation["loss"] == pytest.approx(3 * validation["plain"], rel=1e-5)
    assert small.manifest["components"]["objective"]["name"] == "scaled"
    assert small.manifest["settings"]["objective"] == {"factor": 3.0}

    assert "objective: was scaled, is cross_entropy" in small(*PLUGIN).error()
    assert "objective.factor: was 3.0, is 1.0" in small(*PLUGIN, "objective=scaled").error()
    report = verbs.report([small.out])
    assert report["runs"][0]["metrics"]["plain"] == small.lines[-1]["plain"]
    assert all(f">{text}<" in Path(report["out"]).read_text() for text in ("plain", "validation"))


def test_an_edited_objective_resumes_only_when_allowed_and_the_step_is_recorded(small, tmp_path):
    plugin = tmp_path / "own.py"
    plugin.write_text(PLUGIN[1].read_text())
    words = ("--plugin", plugin, "objective=scaled")
    small.finish(*words, "train.exit_interval=2")
    plugin.write_text(plugin.read_text() + "EDITED = True\n")

    change = "objective scaled (checksum of own.py and the modules that it imports from its folder)"
    assert f"{change}: was" in small(*words).error()
    small.finish(*words, "--allow-changes")
    (resume,) = small.manifest["resumes"]
    assert (resume["step"], list(resume["changes"])) == (2, [change])


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "-cp 2 -pp 2 model.mtp_num_layers=null speedups=[fused_loss]",
        "-cp 2 dataset=mock train.micro_batch_size=2 model.calculate_per_token_loss=true callbacks=[diary]",
    ],
)
def test_a_layout_equals_one_process(megaplug, words):
    report = megaplug("rehearse", TINY, *PLUGIN, "objective=by_sample", *words.split(), "--json").json()
    assert report["ok"] and report["objective"] == "by_sample"
    assert abs(report["steps"][0]["loss"] - math.log(512)) > 0.3  # where cross entropy starts


def test_settings_are_typed_and_reached_by_yaml(megaplug, tmp_path):
    (file := tmp_path / "run.yaml").write_text(
        "objective: scaled\nobjective.factor: 2\ncallbacks: [diary]\ncallbacks.diary.stop_at: 5\n"
    )
    shown = megaplug.show(TINY, *PLUGIN, "--config", file)["settings"]
    assert shown == {"objective": {"factor": 2.0}, "callbacks": {"diary": {"save_at": None, "stop_at": 5}}}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("objective=scald", "Did you mean scaled?"),
        ("objective=scaled objective.facter=2", "Did you mean objective.factor?"),
        ("objective=scaled objective.factor=big", "the field takes a number"),
        ("objective.factor=2", "objective=cross_entropy has no settings"),
        ("callbacks=[diary] callbacks.diary.stop=2", "Did you mean callbacks.diary.stop_at?"),
        ("callbacks.diary.stop_at=2", "Add 'callbacks=[diary]'"),
        ("callbacks=[diary,diary]", "one name twice"),
        ("callbacks=[early_stop] validation.eval_iters=0", "early_stop watches validation, and this run has none"),
    ],
)
def test_a_wrong_setting_names_the_remedy(megaplug, words, message):
    assert message in megaplug("show", TINY, *PLUGIN, *words.split()).error()


def test_diff_takes_the_objective_for_convergence(megaplug, tmp_path):
    (plugin := tmp_path / "other.py").write_text(
        "from dataclasses import replace\nfrom core_hooks import hookimpl\nfrom megaplug_qwen35 import plugin\n"
        "@hookimpl\ndef megaplug_recipes():\n"
        f"    tiny = next(each for each in plugin.megaplug_recipes() if each.name == {json.dumps(TINY)})\n"
        "    yield replace(tiny, name='other', aliases=(), components={**tiny.components, 'objective': 'scaled'})\n"
    )
    found = megaplug("diff", TINY, "other", *PLUGIN, "--plugin", plugin, "--json").json()
    assert {each["field"]: each["b"] for each in found["convergence"]} == {"objective": "scaled", "objective.factor": 1}
