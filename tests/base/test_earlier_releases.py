"""What releases before 0.6 got wrong is not handed on, to an export or to a new run."""

import json
import shutil
from pathlib import Path

import pytest

from core_hooks import MegaplugError
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.provenance import Provenance
from core_hooks.verbs.export.record import find_damage

SUPPORT = Path(__file__).parents[1] / "support"


def as_released(run):
    folder = RunFolder(run)
    folder.write_manifest(folder.read_manifest() | {"first_release": "0.5.2"})
    for checkpoint in run.glob("checkpoints/iter_*"):
        (checkpoint / "provenance.json").unlink()
        (checkpoint / "checksums.json").unlink()
    return run


def going_on_from(run):
    return f"checkpoint.load={run}/checkpoints", "checkpoint.finetune=true"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_refused"), [("compressed-channel", True), ("block", False)])
def test_an_adapter_that_learned_on_raw_fp8_codes_is_refused(megaplug, toy, short, tmp_path, kind, is_refused):
    base = tmp_path / "release"
    quantize = {"source": toy("llama"), "folder": base, "twin": tmp_path / "twin", "kind": kind}
    megaplug.call(SUPPORT / "quantized_toys.py", "quantize", **quantize)
    run = as_released(megaplug.train(*short(base, "train.exit_interval=1", lora=True)).path)
    results = [
        megaplug("export", run, "--out", tmp_path / "export"),
        megaplug("run", *short(base, *going_on_from(run), lora=True), "--out", tmp_path / "next"),
        megaplug("run", *short(base, lora=True), "--out", run),
    ]
    for result in results:
        assert "FP8 codes without their scales" in result.error() if is_refused else result.status == 0, result.stderr


@pytest.mark.slow
def test_no_run_goes_on_from_an_adapter_that_followed_the_post_norms(megaplug, toy, short, tmp_path):
    base = toy("gemma3_text")
    run = megaplug.train(*short(base, lora=True)).path

    def going_on_from_a_copy(name):
        shutil.copytree(run / "checkpoints", tmp_path / name / "checkpoints")
        return megaplug("run", *short(base, *going_on_from(tmp_path / name), lora=True), "--out", tmp_path / f"{name}2")

    assert going_on_from_a_copy("new").status == 0
    as_released(run)
    assert "after their post-norms" in going_on_from_a_copy("old").error()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "targets", "fault"),
    [
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, None, "scales"),
        ("qwen3", {}, ["output_layer"], "tied head"),
        ("gemma3_text", {}, ["linear_qkv", "linear_fc2"], "post-norms"),
        ("qwen35_yarn", {}, None, "YaRN"),
        ("gemma3_text", {}, ["linear_qkv"], None),
        ("qwen3", {}, ["linear_qkv", "linear_fc2"], None),
        ("qwen35", {}, None, None),
    ],
)
def test_an_export_with_a_known_fault_is_not_used(toy, tmp_path, family, config, targets, fault):
    export = toy(family, "model")
    (export / "config.json").write_text(json.dumps(json.loads((export / "config.json").read_text()) | config))
    peft = targets and {"target_modules": targets}
    saved = {"peft": peft, "model": {"share_embeddings_and_output_weights": True}}
    manifest = {"format_version": 1, "megaplug": "0.5.2", "components": {}, "config": saved}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    damage = find_damage(export)
    assert fault in damage if fault else damage is None


@pytest.mark.parametrize(
    ("manifest", "release"),
    [
        ({"format_version": 1, "megaplug": "0.5.2"}, "0.5.2"),
        ({"format_version": 1, "megaplug": "0.6.0"}, "0"),
        ({"files": []}, "0"),
    ],
)
def test_only_an_old_runs_manifest_speaks_for_an_unmarked_checkpoint(tmp_path, manifest, release):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert Provenance.read(tmp_path / "checkpoints/iter_0000001") == Provenance(release)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2}', "Upgrade megaplug"),
        ('{"format_version": 1, "first_release": "new", "base": null}', "is damaged"),
        ('{"format_ver', "is damaged"),
    ],
)
def test_an_unreadable_provenance_is_refused(tmp_path, text, cause):
    (tmp_path / "provenance.json").write_text(text)
    with pytest.raises(MegaplugError, match=cause):
        Provenance.read(tmp_path)
