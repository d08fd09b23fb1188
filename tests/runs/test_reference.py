"""The starting weights' log-probabilities: scored once, kept through kills, and never reused for other weights."""

import json
import shutil
from pathlib import Path

import pytest

PLUGIN = ("--plugin", Path(__file__).parents[1] / "support/anchored.py")
SHORT = (*PLUGIN, "objective=anchored", "train.train_iters=4", "scheduler.lr_decay_iters=4")


@pytest.fixture(scope="module")
def tuning(unbroken):
    return (*SHORT, f"checkpoint.pretrained_checkpoint={unbroken.checkpoints}")


@pytest.fixture(scope="module")
def whole(megaplug, tmp_path_factory, unbroken, tuning):
    run = type(unbroken)(megaplug, tmp_path_factory.mktemp("anchored"))
    run.printed = run.finish(*tuning).stderr
    return run


def stored(run):
    return {file.name: file.stat().st_mtime_ns for file in (run.out / "reference").glob("*.safetensors")}


def test_the_reference_is_the_starting_weights_and_stays(whole):
    assert whole.first_line["validation"]["drift"] == whole.lines[0]["drift"] == 0
    assert whole.lines[1]["drift"] > 1e-3 and whole.lines[1]["validation"]["drift"] > 1e-3
    assert "Scored 5 batches" in whole.printed  # four steps, and one validation that is repeated


def test_kills_in_scoring_and_in_training_lose_nothing(small, whole, tuning):
    assert "SIGKILL" in small(*tuning, at="os.rename .*safetensors", count=3, do="die").error()
    assert len(before := stored(small)) == 2
    assert "Scored 3 batches" in small(*tuning, at="^step", count=7, do="die").stderr
    assert before.items() < stored(small).items()
    printed = small.finish(*tuning).stderr
    assert "resuming from step 2" in printed and "Scor" not in printed
    assert small.lines == whole.lines and stored(small).keys() == stored(whole).keys()


def test_a_resume_scores_new_rows_and_damaged_ones_with_the_starting_weights(small, whole, tuning):
    small.finish(*(word for word in tuning if word != "train.train_iters=4"), "train.train_iters=2")
    last = small.out / "reference" / max(before := stored(small), key=before.get)  # the validation's
    last.write_bytes(last.read_bytes()[:-1] + b"\1")
    printed = small.finish(*tuning).stderr
    assert f"{last.name} is damaged" in printed and "Scored 3 batches" in printed
    assert small.lines == whole.lines


def test_other_weights_at_the_same_path_never_reuse_it(small, whole, unbroken, tmp_path):
    base = shutil.copytree(unbroken.checkpoints / "iter_0000002", tmp_path / "base")
    words = (*SHORT, "peft=lora", f"checkpoint.pretrained_checkpoint={base}")

    def replace_base(step):
        shutil.copytree(unbroken.checkpoints / f"iter_000000{step}", base, dirs_exist_ok=True)

    assert small(*words, at="^step", do="die").status and stored(small)
    replace_base(4)
    assert "is of other weights" in small.finish(*words, "train.exit_interval=2").stderr
    assert small.lines[0]["drift"] == 0
    replace_base(6)
    before = stored(small)
    assert "no longer those that gave the run its reference" in small(*words).error() and stored(small) == before

    source = small.out / "reference/source.json"
    source.write_text(json.dumps(json.loads(source.read_text()) | {"format_version": 2}))
    assert "has format 2, and this megaplug reads up to 1" in small(*words).error()


def test_a_mean_over_samples(small, unbroken):
    """Whichever way Core divides by tokens, and on two ranks that hold different numbers of samples."""
    words = (*PLUGIN, "objective=plain_by_sample", "train.exit_interval=1", "model.hidden_dropout=0", "--nproc", 2)
    small.finish(*words[:2], *words[3:])
    (stock,) = small.lines
    for per_token in ("true", "false"):
        shutil.rmtree(small.out)
        small.finish(*words, f"model.calculate_per_token_loss={per_token}")
        (line,) = small.lines
        assert line["samples"] == 1 and line["length"] > 2
        expected = [stock[name] * line["length"] for name in ("loss", "grad_norm")]
        assert [line["loss"], line["grad_norm"]] == pytest.approx(expected, rel=1e-5)


def test_a_mean_over_samples_leaves_the_routers_loss_as_it_is(megaplug):
    words = ("model=qwen35_tiny_moe", "model.moe_aux_loss_coeff=0.1", "train.train_iters=1", "checkpoint.save=null")
    token, sample = (
        megaplug.train("qwen35_tiny_sft_thd_config", *PLUGIN, *words, f"objective=nothing_by_{per}").column("grad_norm")
        for per in ("token", "sample")
    )
    assert token == sample and token[0] > 0


def test_what_cannot_be_read_ahead_is_refused(megaplug):
    words = ("objective=anchored", "dataset=mock", "dataset.dataloader_type=external")
    assert (
        "does not work with this dataset.dataloader_type"
        in megaplug("show", "qwen35_tiny_sft_thd_config", *PLUGIN, *words).error()
    )
