"""Which step `train` exports, when it exports none, and when it exports again."""

import json
import random
import shutil
from pathlib import Path

import pytest

from core_hooks.api.errors import MegaplugError
from core_hooks.runs.folder import RunFolder
from core_hooks.verbs.export.job import _choose_step, checkpoints_of
from core_hooks.verbs.export.ruin import find_divergence
from core_hooks.verbs.train.record import Choice, TrainRecord
from core_hooks.verbs.train.result import choose_step


def run_of_20_steps(path, losses, manifest):
    """It has saved steps 10 and 20. `losses` are the validations of steps 0, 10 and 20."""
    folder = RunFolder(path)
    config = {"checkpoint": {"save": str(path / "checkpoints")}}
    folder.write_manifest({"megaplug": "0.6.0", "config": config, "validation_samples": 50} | manifest)
    rows = [{"step": 10 * number, "validation": {"loss": loss, "reward": loss}} for number, loss in enumerate(losses)]
    folder.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in ("iter_0000010", "iter_0000020"):
        (path / "checkpoints" / name).mkdir(parents=True)
    return folder


def follows(mode):
    return {"settings": {"callbacks": {"early_stop": {"metric": "reward", "mode": mode}}}}


@pytest.mark.parametrize(
    ("losses", "manifest", "step", "reason"),
    [
        ([3.0, 0.979, 1.0], {}, 10, "validated better than the last, step 20"),
        ([3.0, 0.981, 1.0], {}, 20, "by less than 2%"),
        ([3.0, 0.5, 1.0], {"validation_samples": 49}, 20, "only 49 samples"),
        ([0.1, 2.0, 1.0], {}, 20, "validated best"),
        ([3.0, 1.0, 0.9], {"validation_samples": 2, "best_step": 10}, 10, "callback"),
        ([3.0, 0.99, 1.0], follows("max") | {"best_step": 10}, 10, "callback"),
        ([3.0, 0.99, 1.0], follows("max") | {"best_step": 5}, 20, "the highest reward, 1.0000"),
        ([3.0, 1.0, 0.5], follows("max"), 10, "the highest reward, 1.0000"),
        ([3.0, 0.99, 1.0], follows("min"), 10, "the lowest reward, 0.9900"),
        ([3.0, 1.0], {"best_step": 10}, 10, "step 20 was never validated, and `export --step 20` writes it"),
        ([3.0, 1.0, 0.5], follows("max") | {"best_step": 10}, 10, "better reward before training (3.0000 against 1.0"),
        ([3.0, 1.0], {}, 20, "the last"),
        ([3.0, 0.5, 1.0], {"first_release": "0.5.2"}, 20, "the last"),
        ([], {}, 20, "the last"),
    ],
)
def test_an_earlier_step_wins_only_clearly(tmp_path, losses, manifest, step, reason):
    chosen, why = choose_step(run_of_20_steps(tmp_path, losses, manifest))
    assert chosen == step and reason in why


@pytest.mark.parametrize("manifest", [{}, {"best_step": 10}])
@pytest.mark.parametrize("losses", [[3.0, 1.0], [3.0, 1.0, 2.0]])
def test_export_of_the_best_step_names_a_last_one_that_was_never_validated(tmp_path, losses, manifest):
    folder = run_of_20_steps(tmp_path, losses, manifest)
    step, notes = _choose_step("best", checkpoints_of(folder, folder.require_manifest()), folder)
    assert step == 10 and any("--step 20 writes it" in note for note in notes) == (len(losses) == 2)


@pytest.mark.parametrize(
    ("validation", "training", "is_ruined"),
    [
        ([1.0, 2.1], [1.0, 1.0], True),
        ([1.0, 1.9], [1.0, 99.0], False),
        ([-1.0, -0.5], [1.0, 1.0], False),
        ([0.03, 0.09], [1.0, 1.0], True),
        ([], [1.0, 50.0, 70.0, 60.0], True),
        ([], [1.0, 50.0, 1.0, 60.0], False),
        ([], [0.1, 2.0, 2.0, 2.0], False),
    ],
)
def test_ruin_is_judged_by_validation_or_else_by_a_lasting_training_loss(validation, training, is_ruined):
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(training, 1)]
    rows += [
        {"step": step, "validation": {"loss": loss}} for step, loss in zip((0, len(training)), validation, strict=False)
    ]
    assert bool(find_divergence(rows, len(training), {"config": {"model": {"vocab_size": 1000}}})) == is_ruined


@pytest.mark.parametrize(("after", "is_ruined"), [(0.05, False), (0.11, True)])
def test_a_small_divergence_from_a_teacher_may_double(after, is_ruined):
    rows = [{"step": step, "validation": {"loss": loss}} for step, loss in enumerate((0.0001, after))]
    assert bool(find_divergence(rows, 1, {"learns_from": "teacher"})) == is_ruined


@pytest.mark.parametrize(
    ("before", "after", "error", "is_ruined"),
    [
        (-0.8, -0.3, 0.05, True),
        (-0.8, -0.3, 0.1, False),
        (-0.8, -0.5, 0, False),
        (0.1, 0.21, 0.03, False),
        (0, 1, 0, True),
    ],
)
def test_a_fall_of_the_reward_is_ruin_only_beyond_chance(before, after, error, is_ruined):
    rows = [
        {"step": step, "validation": {"loss": loss, "loss_standard_error": error}}
        for step, loss in enumerate((before, after))
    ]
    assert bool(find_divergence(rows, 1, {"learns_from": "rewards"})) == is_ruined


def judge_rewards(steps, validations=(), resumes=()):
    rows = [{"step": step, "prompt_rewards": rewards} for step, rewards in enumerate(steps, 1)]
    rows += [{"step": step, "validation": each} for step, each in zip((0, len(steps)), validations, strict=False)]
    return find_divergence(rows, len(steps), {"learns_from": "rewards", "resumes": resumes})


GOOD = [0.5, 0.75, 1, 0.625]
NOTHING = [0, 0, 0, 0]
COLLAPSE = [GOOD] * 4 + [NOTHING] * 4


@pytest.mark.parametrize(
    ("steps", "validations", "is_ruined"),
    [
        (COLLAPSE, [], True),
        ([GOOD] + [NOTHING] * 6, [], True),
        ([GOOD] * 90 + [NOTHING] * 4, [], True),
        ([[-1] * 4] * 4 + [[-3] * 4] * 4, [], True),
        ([[1] * 4] * 20 + [[0.6] * 4] * 20, [], False),
        ([GOOD] * 4 + [NOTHING] * 30 + [GOOD], [], False),
        ([[1, 0, 0, 0]] + [NOTHING] * 60, [], False),
        ([GOOD], [], False),
        # A few validation prompts prove nothing either way.
        (COLLAPSE, [{"loss": -0.6}, {"loss": 0}], True),
        ([GOOD] * 8, [{"loss": 0.2}, {"loss": 0.6}], False),
        (COLLAPSE, [{"loss": -0.6, "loss_standard_error": 0.16}, {"loss": 0, "loss_standard_error": 0}], True),
        (COLLAPSE, [{"loss": -0.6, "loss_standard_error": 0.03}] * 2, False),
    ],
)
def test_the_training_reward_shows_a_collapse_that_validation_cannot(steps, validations, is_ruined):
    assert bool(judge_rewards(steps, validations)) == is_ruined


@pytest.mark.parametrize(("change", "is_ruined"), [("rewards", False), ("reward own", False), ("optimizer.lr", True)])
def test_a_changed_reward_is_not_compared_with_the_old_one(change, is_ruined):
    validations = [{"loss": loss, "loss_standard_error": 0} for loss in (-1, 0)]
    assert bool(judge_rewards(COLLAPSE, validations, [{"step": 4, "changes": {change: []}}])) == is_ruined


@pytest.mark.parametrize("solved", [0.03, 0.3])
def test_a_noisy_reward_is_no_ruin(solved):
    draw = random.Random(0).random
    runs = ([[float(draw() < solved) for _ in range(4)] for _ in range(30)] for _ in range(1000))
    assert sum(bool(judge_rewards(steps)) for steps in runs) <= 1


def test_a_full_disk_under_train_json_is_named(tmp_path):
    (tmp_path / "train.json.tmp").symlink_to("/dev/full")
    with pytest.raises(MegaplugError, match=r"is full\. .* Free some space"):
        TrainRecord(job="", hardware="cpu:1", sizes=[], layout=Choice([], "")).write(RunFolder(tmp_path))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--prompt", "caf\udce9"], "--prompt is not UTF-8"),
        (["--prompt", "a", "--system", "caf\udce9"], "--system is not UTF-8"),
        (["--prompt", "a", "--temperature", "inf"], "--temperature"),
    ],
)
def test_generate_names_a_bad_argument(megaplug, bench, words, cause):
    assert cause in megaplug("generate", bench.toy("llama"), *words).error()


def test_a_vanishing_temperature_gives_the_likeliest_tokens(megaplug, bench):
    words = ("generate", bench.toy("llama"), "--prompt", "Hello", "--max-tokens", "4", "--json")
    assert megaplug(*words, "--temperature", "1e-50").json() == megaplug(*words).json()


@pytest.mark.slow
def test_a_run_that_overfits_exports_its_best_step_and_goes_on_from_that(megaplug, bench, tmp_path):
    def chats(name, answer, count):
        turns = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": answer}] for n in range(count)]
        (tmp_path / name).write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
        return tmp_path / name

    pack = ("--tokenizer", bench.toy("llama"), "--seq-length", "256", "--out", held := tmp_path / "held")
    assert megaplug("data", "pack", chats("held.jsonl", "abcx", 50), *pack).status == 0
    words = (f"dataset.packed_val_data_path={held}", "validation.eval_interval=2", "scheduler.lr_decay_style=constant")
    data, run = chats("chats.jsonl", "abcd", 30), tmp_path / "run"
    said = bench.train(bench.toy("llama"), run, *words, "train.train_iters=14", data=data)
    losses = bench.validations(run)
    best = min(losses)
    assert (
        best < 0.98 * losses[-1] and f"Exporting step {2 * losses.index(best)}, which validated better" in said.stderr
    )
    assert "on 50 samples" in said.stderr
    assert bench.call("losses", pack=held, folders=[run / "model"]) == pytest.approx([best], abs=1e-4)
    bench.train(run, tmp_path / "next", *words, "train.train_iters=1", data=data)
    assert bench.validations(tmp_path / "next")[0] == pytest.approx(best, abs=1e-4)


@pytest.mark.slow
def test_a_ruined_run_fails_and_gives_its_weights_only_when_asked(megaplug, bench, tmp_path):
    error = bench.attempt(bench.toy("llama"), run := tmp_path / "run", "optimizer.lr=1").error()
    assert "is ruined" in error and "--allow-ruined" in error and not (run / "model").exists()
    assert "is ruined" in megaplug("export", run, "--out", tmp_path / "out").error()
    assert "is ruined" in bench.attempt(run, tmp_path / "next").error()
    assert "is ruined" in bench.export(run, tmp_path / "out", "--allow-ruined")["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("form", [[], ["--adapter"]])
def test_weights_that_are_not_finite_are_not_exported(megaplug, bench, lora_run, tmp_path, form):
    run = shutil.copytree(lora_run, tmp_path / "run")
    bench.call(
        "spoil_checkpoint", checkpoint=run / "checkpoints/iter_0000002", key="linear_fc2.adapter.linear_out.weight"
    )
    assert "is not finite" in megaplug("export", run, "--out", tmp_path / "out", *form).error()
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.slow
def test_a_damaged_export_is_written_again_and_another_model_is_refused(bench, tmp_path):
    bench.train(bench.toy("llama"), run := tmp_path / "run")
    good = (file := run / "model/model.safetensors").read_bytes()
    file.write_bytes(good[:-4] + bytes(4))
    assert "model.safetensors has changed" in bench.train(bench.toy("llama"), run).stderr
    assert file.read_bytes() == good

    (run / "model/megaplug.json").unlink()  # as releases before 0.6 wrote it
    file.write_bytes(good[:-4])
    copy = shutil.copytree(bench.toy("llama"), tmp_path / "copy")
    assert "cut off" in bench.train(copy, run).stderr and file.read_bytes() == good

    other = shutil.copytree(copy, tmp_path / "other")
    (other / "model.safetensors").write_bytes(good)
    for model in (other, "qwen35_tiny"):
        assert "is another model" in bench.attempt(model, run, "--allow-changes").error()


@pytest.mark.slow
def test_a_run_of_an_earlier_release_keeps_the_lora_that_it_began_with(bench, tmp_path):
    targets = "peft.target_modules=[linear_qkv,linear_proj,linear_fc1,linear_fc2,in_proj,out_proj]"
    model, run, words = bench.toy("nemotron_h"), tmp_path / "run", ("--lora", "4", "checkpoint.save_interval=1")
    said = bench.train(model, run, *words, targets, "model.moe_router_bias_update_rate=1e-3", "train.exit_interval=1")
    assert "expert biases, so this run can be exported only merged" in said.stderr and "Mamba's out_proj" in said.stderr
    assert "peft.target_modules" in bench.attempt(model, run, *words).error()
    manifest = RunFolder(run).read_manifest()
    RunFolder(run).write_manifest(manifest | {"first_release": "0.5.2"})
    assert "resuming from step 1" in bench.train(model, run, *words).stderr


def test_sigterm_during_the_export_is_reported_and_the_same_command_finishes_it(bench, tmp_path):
    plugin = ("--plugin", Path(__file__).parents[1] / "support/signalled_export.py")
    run = tmp_path / "run"
    # The worker writes a shard at the first moment. At the second, the command has moved the weights into the folder.
    for moment in (r"open .*\.part$", r"rename .*exporting/model/config\.json$"):
        result = bench.attempt(bench.toy("llama"), run, *plugin, env={"SIGTERM_AT": moment})
        assert result.status == 143 and "Traceback" not in result.stderr
        assert result.stderr.splitlines()[-1] == "SIGTERM stopped the export. The same command finishes it."
        assert not [*run.glob("model/*"), *run.glob(".model*")]
    bench.train(bench.toy("llama"), run, *plugin)
    assert bench.losses(run / "model") == pytest.approx(bench.validations(run)[-1:], abs=1e-4)
