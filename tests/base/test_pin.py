"""A resume or an export reads the base that the run began with, or is refused."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"
PAUSE = "train.exit_interval=1"
UP = "model.layers.1.mlp.up_proj.weight"


def change_weight(base, name=UP):
    tensors = load_file(base / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    tensors[name].view(-1)[-1] += 1e-3
    save_file(tensors, base / "model.safetensors", {"format": "pt"})


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


CHANGES = {
    f"{UP} differs": change_weight,
    "config.json differs": lambda base: change_json(base / "config.json", rms_norm_eps=0.1),
    "tokenizer_config.json differs": lambda base: change_json(base / "tokenizer_config.json", eos_token="<|im_start|>"),
}


def records(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file() and file.suffix != ".log"}


def test_a_replaced_base_is_refused_and_an_identical_copy_elsewhere_is_taken(megaplug, toy, short, tmp_path):
    base, copy, out = toy("qwen3"), toy("qwen3", "copy"), tmp_path / "out"
    unbroken = megaplug.train(*short(base, lora=True))
    run = megaplug.train(*short(base, PAUSE, lora=True)).path
    before = records(run)
    for cause, change in CHANGES.items():
        change(base)
        assert cause in megaplug("run", *short(base, lora=True), "--out", run, "--allow-changes").error()
        assert cause in megaplug("export", run, "--out", out).error()
        assert cause in megaplug("export", run, "--out", out, "--adapter", "--base", base).error()
        shutil.copytree(copy, base, dirs_exist_ok=True)
    assert records(run) == before and not out.exists()

    shutil.rmtree(base)
    runpy.run_path(str(Path(__file__).with_name("test_weight_files.py")))["shard"](copy)
    assert megaplug("export", run, "--out", out, "--base", copy).status == 0
    assert megaplug.train(*short(copy, lora=True), out=run).column("loss") == unbroken.column("loss")


def test_tensors_that_only_an_export_reads_are_pinned_too(megaplug, toy, short, tmp_path):
    base = toy("qwen35")
    run = megaplug.train(*short(base, "-pp", 2, "model.mtp_num_layers=0", "--nproc", 2))
    pinned = json.loads((run.path / "base.json").read_text())["tensors"]
    assert pinned.keys() == load_file(base / "model.safetensors").keys()
    change_weight(base, tower := next(name for name in pinned if "visual" in name))
    assert f"{tower} differs" in megaplug("export", run.path, "--out", tmp_path / "out").error()


def test_train_gives_the_export_command_that_takes_a_copy_of_the_base(megaplug, toy, tmp_path):
    base, copy, data = toy("qwen35"), toy("qwen35", "copy"), tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"question": f"{n} + 1", "answer": str(n + 1)}) + "\n" for n in range(40)))
    words = ("train", base, data, "--out", tmp_path / "run", "train.train_iters=2", "validation.eval_iters=0")
    assert megaplug(*words, PAUSE).status == 0
    change_weight(base, next(name for name in load_file(base / "model.safetensors") if "visual" in name))
    error = megaplug(*words).error()
    assert "--base" in error
    assert megaplug(*shlex.split(error.strip().splitlines()[-1])[1:], "--base", copy).status == 0


def test_lora_stays_on_its_checkpoint_when_that_run_gains_a_step(megaplug, tmp_path):
    tiny = ["qwen35_tiny_sft_thd_config", "train.train_iters=2", "train.global_batch_size=1", "dataset.num_workers=0"]
    first = megaplug.train(*tiny, PAUSE).path
    lora = [*tiny, "peft=lora", f"checkpoint.pretrained_checkpoint={first}/checkpoints"]
    run = megaplug.train(*lora, PAUSE).path
    assert megaplug("export", run, "--out", tmp_path / "early").status == 0

    megaplug.train(*tiny, out=first)
    refusal = megaplug("run", *lora, "--out", run).error()
    assert "is not the one that the run began with" in refusal and "iter_0000001" in refusal
    assert megaplug("export", run, "--out", tmp_path / "late").status == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("early", "late")}) == 1
    going_on = [f"checkpoint.load={run}/checkpoints", "checkpoint.finetune=true", "--out", tmp_path / "next"]
    assert "iter_0000001" in megaplug("run", *lora, *going_on).error()
    megaplug.train(*lora[:-1], f"{lora[-1]}/iter_0000001", out=run)


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_without_a_pin_gets_one_at_its_next_start(megaplug, toy, short, tmp_path, lora):
    base = toy("qwen3")
    run = megaplug.train(*short(base, PAUSE, lora=lora)).path
    pin = (run / "base.json").read_text()
    (run / "base.json").unlink()
    assert megaplug("export", run, "--out", tmp_path / "out").status == 0
    megaplug.train(*short(base, lora=lora), out=run)
    assert (run / "base.json").read_text() == pin


def test_a_finished_run_without_a_pin_gets_one_at_its_next_export(megaplug, toy, short, tmp_path):
    base = toy("qwen3")
    run = megaplug.train(*short(base, lora=True)).path
    (run / "base.json").unlink()
    notes = megaplug("export", run, "--out", tmp_path / "first", "--json").json()["notes"]
    assert any("is taken as it is now" in note for note in notes)
    change_weight(base)
    assert f"{UP} differs" in megaplug("export", run, "--out", tmp_path / "second").error()


def test_an_exported_adapter_refuses_another_base(megaplug, toy, short, tmp_path):
    base, adapter = toy("qwen3"), tmp_path / "adapter"
    run = megaplug.train(*short(base, lora=True)).path
    assert megaplug("export", run, "--out", adapter, "--adapter").status == 0
    assert str(tmp_path) not in (adapter / "base.json").read_text()
    generate = ("generate", adapter, "--prompt", "1+1", "--max-tokens", "1")
    assert megaplug(*generate).status == 0

    change_weight(base)
    going_on = short(base, f"checkpoint.load={adapter}", "checkpoint.finetune=true", lora=True)
    assert f"{UP} differs" in megaplug(*generate).error()
    assert f"{UP} differs" in megaplug("run", *going_on, "--out", tmp_path / "next").error()
    (adapter / "base.json").unlink()
    assert megaplug(*generate).status == 0


def test_an_adapters_checkpoint_refuses_another_base_wherever_it_lies(megaplug, toy, short, tmp_path):
    base, saved = toy("qwen3"), tmp_path / "saved"
    unbroken = megaplug.train(*short(base, f"checkpoint.save={saved}", "checkpoint.save_interval=1", lora=True))
    load = f"checkpoint.load={shutil.copytree(saved / 'iter_0000001', tmp_path / 'renamed')}"
    assert megaplug.train(*short(base, load, lora=True)).column("loss") == unbroken.column("loss")[1:]

    change_weight(base)
    for finetune in ("true", "false"):
        words = short(base, load, f"checkpoint.finetune={finetune}", lora=True)
        assert f"{UP} differs" in megaplug("run", *words, "--out", tmp_path / finetune).error()


def test_an_export_fetches_a_hub_base_at_its_recorded_commit(megaplug, toy, short, tmp_path):
    mock = runpy.run_path(str(SUPPORT / "mock_hub.py"))
    base, cache, plugin = toy("qwen3"), tmp_path / "cache", ("--plugin", SUPPORT / "mock_hub.py")
    with mock["serving"]() as server:
        env = {"MOCK_HUB": json.dumps([server.url, str(cache)])}
        first = server.commit({file.name: file.read_bytes() for file in base.iterdir()})
        run = megaplug.train(*short(mock["NAME"], lora=True), *plugin, env=env).path
        change_weight(base)
        server.commit({file.name: file.read_bytes() for file in base.iterdir()})
        for number, words in enumerate([(), ("--base", mock["NAME"])]):
            shutil.rmtree(cache)
            server.downloads.clear()
            export = ["export", run, "--out", tmp_path / f"out{number}", *words]
            assert not megaplug.call(SUPPORT / "mock_hub.py", "command", env=env, words=export)
            assert {commit for commit, _ in server.downloads} == {first}
