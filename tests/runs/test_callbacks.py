"""A callback sees every event on every rank, can save and stop them all, and keeps its state."""

import json
from pathlib import Path

import pytest

from core_hooks import MegaplugError, Run
from core_hooks.runs.folder import RunFolder
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.train.result import choose_step

SUPPORT = Path(__file__).parents[1] / "support"
PLUGIN = ("--plugin", SUPPORT / "plugged.py")


def test_events_a_save_a_stop_and_a_resume(small):
    words = (*PLUGIN, "callbacks=[diary]", "-pp", 2, "train.train_iters=5", "checkpoint.save_interval=9")
    stopped = small.finish(*words, "callbacks.diary.save_at=1", "callbacks.diary.stop_at=3")
    assert "Stopped at step 3: the diary is full." in stopped.stderr and small.steps == [1, 3]
    assert small.manifest["stopped"] == {"step": 3, "reason": "the diary is full"}
    small.finish(*words)
    diaries = [[json.loads(line) for line in (small.out / f"diary{rank}").read_text().splitlines()] for rank in (0, 1)]
    assert diaries[0] == diaries[1]
    assert ", ".join(f"{event} {step}" for event, step, *_ in diaries[0]) == (
        "start 0, step 1, save 1, step 2, validation 2, step 3, save 3, end 3, "
        "start 3, step 4, validation 4, step 5, validation 5, save 5, end 5"
    )
    assert [(line["steps_seen"], line["twice"]) for line in small.lines] == [
        (line["step"], 2 * line["loss"]) for line in small.lines
    ]
    assert "stopped" not in small.manifest and "callback.diary" in small.manifest["components"]


def test_a_resume_reports_an_edited_callback(small, tmp_path):
    plugin = tmp_path / "own.py"
    plugin.write_text(PLUGIN[1].read_text())
    words = ("--plugin", plugin, "callbacks=[diary]")
    small.finish(*words, "train.exit_interval=2")
    plugin.write_text(plugin.read_text() + "EDITED = True\n")

    assert "changed since the checkpoint: callback diary (checksum of own.py" in small.finish(*words).stderr
    (resume,) = small.manifest["resumes"]
    change = "callback diary (checksum of own.py and the modules that it imports from its folder)"
    assert (resume["step"], list(resume["changes"])) == (2, [change])


@pytest.mark.parametrize("name", ["loss", "lm loss", "peak_memory_gib"])
def test_a_metric_may_not_take_one_of_the_runs_own_names(name, tmp_path):
    run = Run(config=None, folder=tmp_path, rank=0, step=1)
    with pytest.raises(MegaplugError, match=f"is named '{name}', as one of the run's own is"):
        run.log(**{name: 1.0})


def best_steps(small):
    """Return the steps that `train` and `export --step best` take."""
    job = ExportJob.create(small.out, small.out / "x", "best", allow_mismatch=False)
    return choose_step(RunFolder(small.out))[0], job.step


def test_early_stop_counts_across_a_resume_and_stays_stopped(small, unbroken):
    words = ("callbacks=[early_stop]", "callbacks.early_stop.patience=2", "callbacks.early_stop.min_delta=100")
    small.finish(*words, "train.exit_interval=4")
    # The loss has fallen since step 2, but by less than min_delta.
    assert best_steps(small) == (2, 2)
    for _ in range(2):
        assert "Stopped at step 6: validation loss has not improved" in small.finish(*words).stderr
        assert small.lines == unbroken.lines[:6] and small.steps[-1] == 6
        assert best_steps(small) == (2, 2)
    (states := small.out / "callbacks.json").rename(kept := small.out / "kept")
    states.write_text("{")
    assert "callbacks.json is damaged" in small(*words).error()
    kept.replace(states)
    assert "callbacks that ran before, and do not now: early_stop" in small.finish().stderr
    assert small.lines == unbroken.lines and "best_step" not in small.manifest


@pytest.mark.parametrize(
    ("callbacks", "metric", "hint"),
    [("early_stop", "accuracy", "It has loss."), ("diary,early_stop", "steps_seen", "`metric_names`")],
)
def test_early_stop_refuses_an_unknown_metric_before_training(megaplug, small, callbacks, metric, hint):
    words = (*PLUGIN, f"callbacks=[{callbacks}]", f"callbacks.early_stop.metric={metric}")
    error = small(*words).error()
    assert f"{metric} is no result of validation." in error and hint in error
    assert not (small.out / "manifest.json").exists()
    assert f"{metric} is no result of validation." in megaplug("check", *small.words, *words).stdout


@pytest.mark.slow
def test_early_stop_refuses_what_an_objective_does_not_give_in_the_first_step(small):
    words = (*PLUGIN, "objective=scaled", "callbacks=[early_stop]", "callbacks.early_stop.metric=plan")
    assert "plan is no result of validation. Did you mean plain?" in small(*words).error()
    assert not small.lines


FOLLOWING_THE_SCORE = (
    *("--plugin", SUPPORT / "scoring_callback.py", "callbacks=[early_stop,score]"),
    *("callbacks.early_stop.metric=score", "callbacks.early_stop.mode=max"),
    *("validation.eval_interval=1", "checkpoint.save_interval=100"),
)


@pytest.mark.slow
def test_the_step_that_early_stop_judged_best_outlasts_pruning_and_a_resume(small):
    """The score peaks at step 2, while the loss falls on."""
    words = (*FOLLOWING_THE_SCORE, "callbacks.score.values=[1,5,4,3,2]", "--keep", 1, "--nproc", 2)
    small.finish(*words, "train.exit_interval=4")
    for _ in range(2):
        assert "has not improved on 5.0000 in 3 validations since step 2" in small.finish(*words).stderr
        assert (small.manifest["stopped"]["step"], small.manifest["best_step"]) == (5, 2)
        lowest_loss = min(small.lines, key=lambda line: line["validation"]["loss"])["step"]
        assert lowest_loss != 2 and set(small.steps) == {2, lowest_loss, 5}


@pytest.mark.slow
def test_without_keep_only_the_latest_best_step_adds_a_checkpoint(small):
    small.finish(*FOLLOWING_THE_SCORE, "callbacks.score.values=[1,2,3,4,5,0,0,0]", "checkpoint.save_interval=2")
    assert small.manifest["best_step"] == 5
    assert small.steps == [2, 4, 5, 6, 8]
