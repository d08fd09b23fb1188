"""Bridge's own recipes, listed without importing it and run with its script's flags."""

from pathlib import Path

import pytest

from core_hooks.verbs import list_entries

STOCK = Path(__file__).parent / "support/stock_bridge.py"
VANILLA = "vanilla_gpt_pretrain_config"
TOY = [f"model.{each}" for each in ("num_layers=2", "hidden_size=32", "num_attention_heads=4")]
TOY += ["tokenizer.vocab_size=128", "validation.eval_iters=0", "dataset.num_workers=0"]


def test_every_recipe_that_bridge_exports_is_listed(megaplug):
    listed = {row["name"] for row in list_entries("recipes") if row["plugin"] == "bridge"}
    exported = set(megaplug.call(STOCK, "recipe_names"))
    assert len(exported) > 300 and exported - listed == set()


def test_the_flags_of_bridges_script(megaplug):
    flags = {
        "--max_steps": ("train.train_iters", 50),
        "--global_batch_size": ("train.global_batch_size", 16),
        "--micro_batch_size": ("train.micro_batch_size", 1),
        "--seq_length": ("dataset.seq_length", 64),
        "-tp": ("model.tensor_model_parallel_size", 2),
        "-pp": ("model.pipeline_model_parallel_size", 4),
        "-cp": ("model.context_parallel_size", 2),
        "-vp": ("model.virtual_pipeline_model_parallel_size", 2),
        "-ep": ("model.expert_model_parallel_size", 4),
        "-etp": ("model.expert_tensor_parallel_size", 1),
        "--lr": ("optimizer.lr", 0.01),
        "--min_lr": ("optimizer.min_lr", 0.001),
        "--warmup_iters": ("scheduler.lr_warmup_iters", 3),
        "--save_interval": ("checkpoint.save_interval", 7),
        "--pretrained_checkpoint": ("checkpoint.pretrained_checkpoint", "/it's a, [folder]\\"),
        "--save_dir": ("checkpoint.save", "1e3"),
        "--load_dir": ("checkpoint.load", "$(old)"),
    }
    words = [word for flag, (_, value) in flags.items() for word in (flag, str(value))]
    toy = [*TOY[1:], "model.num_layers=8", "model.num_moe_experts=4", "model.sequence_parallel=true"]
    config = megaplug("run", "--recipe", VANILLA, *words, *toy, "--dry-run", "--json").json()["config"]
    for key, value in flags.values():
        section, name = key.split(".")
        assert config[section][name] == value


@pytest.fixture
def indexed(megaplug, tmp_path):
    megaplug.call(STOCK, "write_indexed", prefix=tmp_path / "text")
    return f"dataset.data_path={tmp_path / 'text'}"


def test_indexed_data_on_which_core_would_hang_or_crash_is_refused(megaplug, indexed, tmp_path):
    assert "dataset.split=9999,8,2 leaves none for validation" in megaplug("check", VANILLA, *TOY, indexed).stdout
    (tmp_path / "text.idx").write_bytes((tmp_path / "text.idx").read_bytes()[:60])
    assert "cut short" in megaplug("check", VANILLA, *TOY, indexed).stdout


def test_one_trains_through_the_runner_on_indexed_data(megaplug, indexed):
    flags = ["--max_steps=4", "--global_batch_size=2", "--seq_length=32", "--lr=0.01", "--warmup_iters=0"]
    run = megaplug.train(f"bridge:{VANILLA}", *flags, *TOY, indexed, "dataset.split='9,1,0'")
    assert run.manifest["plugin"] == "bridge" and "indexed data" in run.stderr
    assert run.column("loss")[-1] < run.column("loss")[0] - 0.5
    assert (run.path / "checkpoints/iter_0000004").is_dir()


def test_one_that_needs_the_hub_says_so(megaplug):
    assert "needs the Hugging Face hub" in megaplug("show", "qwen3_600m_pretrain_config").error()


def test_their_mock_data_is_announced(megaplug):
    assert "MOCK DATA" in megaplug("check", VANILLA, *TOY, "--json").json()["data"][0]
