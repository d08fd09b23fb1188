"""A script that calls Bridge itself gets the blend and the speedups, and trains as the runner does."""

import contextlib
import copy
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from core_hooks import MegaplugError

EXAMPLE = Path(__file__).parents[1] / "examples/own_script.py"
TINY, SHORT = "qwen35_tiny_sft_thd_config", ["train.train_iters=3", "scheduler.lr_warmup_iters=1"]
AUTO_RECIPE = """
from dataclasses import replace
from core_hooks import hookimpl
from megaplug_qwen35.recipes.catalog import recipes

@hookimpl
def megaplug_recipes():
    yield replace(next(recipes()), name="fast", components={"speedups": "auto"})
"""


def example(out, data):
    """The losses that Bridge logs, and the kernels that ran."""
    from unittest import mock

    from megatron.bridge.training import train

    from megaplug_fast.ops.output_head import Head

    with (
        mock.patch.object(train, "training_log", wraps=train.training_log) as log,
        mock.patch.object(Head, "score", autospec=True, side_effect=Head.score) as fused,
    ):
        runpy.run_path(str(EXAMPLE))["main"](out, TINY, data, *SHORT)
    return [float(call.args[0]["lm loss"]) for call in log.call_args_list], fused.called


def test_the_example_trains_as_the_runner_does(megaplug, tmp_path):
    data = runpy.run_path(str(EXAMPLE))["SAMPLE"]
    ((losses, is_fused),) = megaplug.call(__file__, "example", on_ranks=1, out=tmp_path / "own", data=data)
    run = megaplug.train(TINY, f"dataset.raw_train_data_path={data}", "speedups=none", *SHORT)
    assert is_fused and losses == pytest.approx(run.column("loss"), rel=1e-5)
    assert (tmp_path / "own/checkpoints/iter_0000003").is_dir()


def groups_in_use(out):
    """How many process groups have run a collective by the second step, beside Core's own gloo groups."""
    from megatron.bridge.training.pretrain import pretrain
    from torch.distributed.distributed_c10d import _world

    from core_hooks.script import load_recipe

    config, step = load_recipe(TINY, [*SHORT, "validation.eval_iters=0"], out=out)
    counts = []

    def counting(state, rows, model):
        used = [group for group in _world.pg_map if group._get_sequence_number_for_group()]
        counts.append(sum("GLOO" not in group.group_desc for group in used))
        return step(state, rows, model)

    pretrain(config, counting)
    return counts[-1]


def test_its_groups_of_one_rank_share_a_communicator(megaplug, tmp_path):
    assert megaplug.call(__file__, "groups_in_use", on_ranks=1, out=tmp_path) == [1]


def test_its_imports_leave_megatron_for_later():
    code = f"import runpy, sys; runpy.run_path({str(EXAMPLE)!r}); assert 'megatron' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def edited(out, edit):
    """How often the fused loss is installed and runs in two steps, on a recipe that has `speedups=auto` of its own."""
    from unittest import mock

    from core_hooks.script import apply_speedups, load_recipe

    (plugin := Path(out, "fast_toy.py")).write_text(AUTO_RECIPE)
    words = [
        "train.train_iters=2",
        "scheduler.lr_warmup_iters=1",
        "train.global_batch_size=1",
        "validation.eval_iters=0",
    ]
    config, step = load_recipe("fast", words + ["speedups=[fused_loss]"] * (edit == "named"), out=out, plugins=[plugin])
    from megatron.bridge.training.pretrain import pretrain

    from megaplug_fast import upstream
    from megaplug_fast.ops.output_head import Head

    if edit in ("auto", "none"):
        step = apply_speedups(config, step, edit)
    elif edit == "copy":
        step = apply_speedups(config := copy.copy(config), step)
    elif edit:
        config.model.logit_dtype = config.model.params_dtype
    with (
        mock.patch.object(Head, "score", autospec=True, side_effect=Head.score) as fused,
        mock.patch.object(upstream, "check_output_layer") as installed,
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        try:
            pretrain(config, step)
        except MegaplugError as error:
            return str(error)
    return installed.call_count, fused.call_count, "Running without fused_loss" in said.getvalue()


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("", [1, 2, False]),
        ("auto", [1, 2, False]),
        ("copy", [1, 2, False]),
        ("none", [0, 0, False]),
        ("field", [0, 0, True]),
        ("named", "The speedup fused_loss cannot run with the edited config: it does not support model.logit_dtype."),
    ],
)
def test_a_recipes_speedups_give_way_to_the_script(megaplug, tmp_path, edit, expected):
    (found,) = megaplug.call(__file__, "edited", on_ranks=1, out=tmp_path, edit=edit)
    assert found[: len(expected)] == expected


def mistakes(out):
    from core_hooks.script import apply_speedups, load_recipe
    from megaplug_parquet_blend import blend_dataset

    config, step = load_recipe(TINY, ["speedups=[fused_loss]"], out=out)
    for call, cause in [
        (lambda: load_recipe(TINY, ["train.train_iter=2"], out=out), "Did you mean train.train_iters?"),
        (lambda: load_recipe(TINY, ["model.sequence_parallel=true"], out=out), "would not hold"),
        (lambda: load_recipe(TINY, "train.train_iters=2", out=out), "Give a list"),
        (lambda: load_recipe(TINY, ["callbacks=[early_stop]"], out=out), "Callbacks need `megaplug run`"),
        (lambda: apply_speedups(config, step), "has speedups already"),
        (lambda: apply_speedups(config, step.__wrapped__, ["fused_mlp"]), "it needs an NVIDIA GPU"),
        (lambda: blend_dataset(config, raw_train_path="a"), "Did you mean raw_train_data_path?"),
    ]:
        with pytest.raises(MegaplugError, match=re.escape(cause)):
            call()
    config.dataset.seq_length //= 2
    with pytest.raises(MegaplugError, match="call blend_dataset after the change"):
        config.dataset.build_datasets(SimpleNamespace(tokenizer=None))
    config.train.train_iters, config.train.num_epochs = None, 4
    dataset = blend_dataset(config, raw_train_data_path=runpy.run_path(str(EXAMPLE))["SAMPLE"])
    return config.train.train_iters, 4 * dataset.epoch_size(config) // config.train.global_batch_size


def test_mistakes_are_named_and_epochs_counted(megaplug, tmp_path):
    steps, expected = megaplug.call(__file__, "mistakes", out=tmp_path)
    assert steps == expected > 0
