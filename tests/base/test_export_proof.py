"""An export compares the folder that it wrote with the checkpoint. tests/models has the cases of Bridge's faults."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"
WRONG = ("--plugin", SUPPORT / "wrong_exports.py")
HEAD_TOO = "peft.target_modules=[linear_qkv,output_layer]"


def test_the_line_is_printed_and_recorded(megaplug, toy, short, tmp_path):
    run, out = megaplug.train(*short(toy("qwen35_moe"), lora=True)), tmp_path / "out"
    for name, flags in {"merged": (), "adapter": ("--adapter",)}.items():
        printed = megaplug("export", run.path, "--out", out / name, *flags).stdout
        (line,) = [line for line in printed.splitlines() if "erified" in line]
        assert line.startswith("Verified: the export, as transformers loads it, matches the checkpoint in all 4 layers")
        card = (out / name / "README.md").read_text()
        assert line in card and "Verified: the starting model matches transformers in all 4 layers" in card
        assert json.loads((out / name / "megaplug.json").read_text())["proof"]["detail"] in line
    recorded = [(each["kind"], each["proof"]["status"]) for each in run.manifest["exports"]]
    assert recorded == [("merged", "match"), ("adapter", "match")]


@pytest.mark.parametrize(
    ("fault", "family", "overrides", "flags", "where"),
    [
        ("tied head", "llama", [HEAD_TOO], [], "at the final norm or the head"),
        ("experts", "qwen3_moe", [], [], "first at layer 0"),
        ("alpha", "qwen3", [], ["--adapter"], "first at layer 0"),
        ("router bias", "glm45", [], ["--dtype=bfloat16"], "at layer 1: the router's bias differs"),
    ],
)
def test_a_wrong_export_leaves_nothing(megaplug, toy, short, tmp_path, fault, family, overrides, flags, where):
    run, out = megaplug.train(*short(toy(family), *overrides, lora=True)), tmp_path / "exports/out"
    export = ("export", run.path, "--out", out, *flags)
    assert f"differs from the checkpoint {where}" in megaplug(*export, *WRONG, env={"WRONG": fault}).error()
    assert not list(out.parent.iterdir())
    # A killed export leaves the messages of its trace, which the next must not take for its own.
    (out.parent / ".out.exporting").mkdir()
    for number in range(8):
        torch.save("a message of an earlier export", out.parent / f".out.exporting/trace-{number}.pt")
    assert megaplug(*export, "--json").json()["proof"]["status"] == "match"


def test_a_bf16_run_whose_norms_the_conversion_rounds_raises_no_false_alarm(megaplug, toy, short, tmp_path):
    """Megatron holds the gamma of GDN's norm minus 1, so training gives it values that BF16 cannot hold again.

    A CPU trains in FP32. So the weights begin with the values of a BF16 run, and the steps are too small to move them.
    """
    file = toy("qwen35") / "model.safetensors"
    weights = {name: each.bfloat16().float() for name, each in load_file(file).items()}
    for name in weights:
        if name.endswith("linear_attn.norm.weight"):
            weights[name] = 1 + (weights[name] / 10).bfloat16().float()
    save_file(weights, file, {"format": "pt"})
    run = megaplug.train(*short(file.parent, "optimizer.lr=1e-20"))
    manifest = run.manifest
    manifest["config"]["model"]["params_dtype"] = "bfloat16"
    (run.path / "manifest.json").write_text(json.dumps(manifest))
    assert megaplug("export", run.path, "--out", tmp_path / "out", "--json").json()["proof"]["status"] == "match"


def test_the_flag_exports_it_anyway_and_the_card_says_so(megaplug, toy, short, tmp_path):
    run, out = megaplug.train(*short(toy("qwen3"), lora=True)), tmp_path / "out"
    result = megaplug("export", run.path, "--out", out, "--adapter", "--allow-mismatch", *WRONG, env={"WRONG": "alpha"})
    assert result.status == 0 and "Mismatch: the export" in result.stdout
    assert "Mismatch: the export" in (out / "README.md").read_text()


@pytest.mark.parametrize("kind", ["block", "compressed-channel"])
def test_a_quantised_base_that_is_mishandled_is_found(megaplug, toy, short, tmp_path, kind):
    release = tmp_path / "release"
    folders = {"source": toy("qwen3"), "folder": release, "twin": tmp_path / "twin"}
    megaplug.call(SUPPORT / "quantized_toys.py", "quantize", kind=kind, **folders)
    if kind == "block":
        export = ("export", megaplug.train(*short(release)).path, "--out", tmp_path / "out", *WRONG)
        assert "differs from the checkpoint in its files" in megaplug(*export, env={"WRONG": "scales"}).error()
    else:
        words = (
            *short(release),
            "--plugin",
            SUPPORT / "wrong_models.py",
            "speedups=[wrong]",
            "--out",
            tmp_path / "run",
        )
        assert "first at layer 0" in megaplug("run", *words, env={"WRONG": "raw codes"}).error()


def test_a_large_model_is_sampled(megaplug, toy, short, tmp_path):
    run = megaplug.train(*short(toy("qwen35_moe"), lora=True))
    words = ("export", run.path, "--out", tmp_path / "out", "--json", *WRONG)
    proof = megaplug(*words, env={"WRONG": "nothing, but it is large"}).json()["proof"]
    assert proof["status"] == "match" and "a sample of 2 of its 4 layers" in proof["detail"]
