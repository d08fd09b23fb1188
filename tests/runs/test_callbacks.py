"""A callback sees every event on every rank, can save and stop them all, and keeps its state."""

import json
from pathlib import Path

PLUGIN = ("--plugin", Path(__file__).parents[1] / "support/plugged.py")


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


def test_early_stop_counts_across_a_resume_and_stays_stopped(small, unbroken):
    words = ("callbacks=[early_stop]", "callbacks.early_stop.patience=2", "callbacks.early_stop.min_delta=100")
    small.finish(*words, "train.exit_interval=4")
    for _ in range(2):
        assert "Stopped at step 6: validation loss has not improved" in small.finish(*words).stderr
        assert small.lines == unbroken.lines[:6] and small.steps[-1] == 6
    (states := small.out / "callbacks.json").rename(kept := small.out / "kept")
    states.write_text("{")
    assert "callbacks.json is damaged" in small(*words).error()
    kept.replace(states)
    assert "callbacks that ran before, and do not now: early_stop" in small.finish().stderr
    assert small.lines == unbroken.lines


def test_early_stop_refuses_an_unknown_metric_in_the_first_step(small):
    error = small("callbacks=[early_stop]", "callbacks.early_stop.metric=accuracy").error()
    assert "accuracy is no result of validation. It has loss." in error and not small.lines
