"""No secret is stored, reported or printed."""

import json

import pytest

from core_hooks import MegaplugError
from core_hooks.runs.folder import RunFolder
from core_hooks.verbs import report, sbatch

SECRET = "hunter2"


def holders(folder):
    return [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_a_run_keeps_no_secret(small, tmp_path):
    (settings := tmp_path / "settings.yaml").write_text(f"env_vars: {{WANDB_API_KEY: {SECRET}, COLOUR: teal}}")
    result = small.finish(
        *("train.train_iters=1", "--config", settings, f"logger.save_config_filepath={small.out}/config.yaml"),
        f"env_vars.HF_TOKEN={SECRET}",
        f"env_vars.MIRROR='http://me:{SECRET}@127.0.0.1:9'",
        f"tokenizer.hf_tokenizer_kwargs={{token:{SECRET}}}",
    )
    assert holders(small.out) == [] and SECRET not in result.stdout + result.stderr
    for name in ("manifest.json", "config.yaml", "checkpoints/iter_0000001/run_config.yaml"):
        assert "HF_TOKEN" in (text := (small.out / name).read_text()) and "teal" in text


def test_secrets_that_an_early_release_stored_are_hidden_and_are_no_change(finished, tmp_path):
    finished.as_first_released()
    manifest = finished.manifest
    manifest["overrides"] += [f"env_vars.HF_TOKEN={SECRET}", f"env_vars.WANDB_API_KEY: '{SECRET}' (in my.yaml)"]
    manifest["config"]["env_vars"] |= {"HF_TOKEN": SECRET, "WANDB_API_KEY": SECRET}
    manifest["config"]["tokenizer"]["hf_tokenizer_kwargs"] = {"token": SECRET}  # a convergence field
    (finished.out / "manifest.json").write_text(json.dumps(manifest))
    assert SECRET not in str(report([finished.out]))
    page = (finished.out / "report.html").read_text()
    assert SECRET not in page and "env_vars.HF_TOKEN=" in page and "(in my.yaml)" in page
    renewed = f"tokenizer.hf_tokenizer_kwargs={{token:{SECRET}-renewed}}"
    finished.finish("train.train_iters=10", "scheduler.lr_decay_iters=9", renewed)
    assert finished.manifest["resumes"] == [{"step": 9, "changes": {}}] and holders(finished.out) == []


def test_a_data_file_with_a_secrets_name_keeps_its_fingerprint(tmp_path):
    data = {"fingerprint": {"passwords.csv": "1f3a"}, "shares": {"api_keys.jsonl": {"rows": 1.0}}}
    RunFolder(tmp_path).write_manifest({"megaplug": "0", "data": data})
    assert RunFolder(tmp_path).read_manifest()["data"] == data


def test_a_batch_script_takes_no_secret(tmp_path):
    with pytest.raises(MegaplugError, match=r"env_vars\.HF_TOKEN=<hidden> would put a secret into the script"):
        sbatch("qwen35_tiny_sft_thd_config", [f"env_vars.HF_TOKEN={SECRET}"], out=tmp_path)
