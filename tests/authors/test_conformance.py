"""Our own plugins pass the conformance kit, and each check fails on a plugin that is wrong."""

from pathlib import Path

import pytest

from core_hooks import MegaplugError
from core_hooks.testing import Conformance, ConformanceError
from core_hooks.verbs import list_entries

WRONG = {"plugins": [Path(__file__).with_name("wrong_plugin.py")]}
QWEN, QWEN_9B, NANO = "qwen35_tiny_sft_thd_config", "qwen35_text_9b_pretrain_config", "nemotron_3_nano_sft_config"
OURS = sorted(file.parent.name for file in Path(__file__).parents[2].glob("plugins/*/pyproject.toml"))


@pytest.mark.parametrize("plugin", ["builtin", "bridge", *OURS])
def test_our_plugins_import_lazily(plugin):
    Conformance().check_imports(plugin)


def test_our_recipes_resolve_and_keep_their_contracts(kit):
    recipes = [row for row in list_entries("recipes") if row["plugin"] in OURS]
    assert {row["plugin"] for row in recipes} == {"nemotron", "parquet_blend", "qwen35"}
    for row in recipes:
        model = ["model=qwen35_2b"] if row["name"].startswith("hf_") else []
        shown = kit.check_recipe(row["aliases"][0] if row["aliases"] else row["name"], model)
        assert (shown["recipe"], shown["tier"]) == (row["name"], row["tier"])


@pytest.mark.parametrize(
    ("recipe", "words"),
    [(QWEN, ""), (QWEN, "dataset.enable_offline_packing=false"), (NANO, ""), ("plain", "")],
    ids=["packed", "padded", "generated packs", "mock"],
)
def test_our_datasets_conform(kit, recipe, words):
    kit.check_dataset(recipe, words.split(), **WRONG)


@pytest.mark.parametrize(("recipe", "kind"), [(QWEN_9B, "gdn"), (NANO, "mamba")])
def test_our_cpu_attention_conforms(kit, recipe, kind):
    """Full-size recipes, one with MTP and one with TP and EP. Both have softmax layers too, on the cpu backend."""
    kit.check_attention(recipe, kind, "reference")


def test_allgather_conforms(kit):
    kit.check_dispatcher("plain", "allgather", **WRONG)


def test_the_fused_loss_conforms(kit):
    kit.check_speedup(QWEN, "fused_loss", **WRONG)


def test_a_speedup_is_checked_with_those_that_it_needs(kit):
    kit.check_speedup(QWEN, "on_top", **WRONG)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import numpy", "imports numpy, which every megaplug command would wait for"),
        ("def megaplug_speedups(): pass", "did not load: megaplug_speedups lacks the @hookimpl"),
        ("@hookimpl\ndef megaplug_speedups():\n import numpy\n yield from ()", "imports numpy"),
    ],
)
def test_an_eager_or_broken_plugin_fails(tmp_path, source, message):
    file = tmp_path / "wrong.py"
    file.write_text(f"from core_hooks import hookimpl\n@hookimpl\ndef megaplug_recipes(): return []\n{source}\n")
    with pytest.raises(ConformanceError, match=message):
        Conformance().check_imports(file)


def test_a_plugin_that_is_not_installed_fails():
    with pytest.raises(ConformanceError, match=r"No plugin named 'qwen3' is installed. Did you mean qwen35\?"):
        Conformance().check_imports("qwen3")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("faster", "breaks its contract:\n  optimizer.lr goes from"),
        ("misspelt", "train.micro_batchsize"),
        ("indivisible", "global_batch_size"),
    ],
)
def test_a_wrong_recipe_fails(kit, recipe, message):
    with pytest.raises(ConformanceError, match=message):
        kit.check_recipe(recipe, **WRONG)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unseeded", "training row 0 is not deterministic"),
        ("streaming", "training row 0 is not deterministic"),
        ("unpicklable", "cannot be pickled"),
        ("forgetful", "training row 0 differs in a pickled copy"),
        ("restless", "its fingerprint is"),
    ],
)
def test_a_wrong_dataset_fails(kit, name, message):
    with pytest.raises(ConformanceError, match=message):
        kit.check_dataset("plain", [f"dataset={name}"], **WRONG)


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("softmax", "leaky", "leaks across the samples"),
        ("gdn", "leaky", "leaks across the samples"),
        ("softmax", "misscaled", "on separate samples, the loss of token"),
        ("softmax", "detached", "on separate samples, the gradient of .*self_attention"),
        ("softmax", "fused", "cannot be checked on a CPU: this machine shows no NVIDIA GPU"),
        ("softmax", "unpacked", "cannot be checked on a CPU: it takes no packed rows"),
    ],
)
def test_a_wrong_attention_backend_fails(kit, kind, name, message):
    with pytest.raises(ConformanceError, match=message):
        kit.check_attention(QWEN, kind, name, **WRONG)


def test_a_backend_that_declares_no_packing_may_ignore_boundaries(kit):
    kit.check_attention("plain", "softmax", "unpacked", **WRONG)


@pytest.mark.parametrize(
    ("recipe", "name", "message"),
    [
        ("plain", "loses_a_token", "differs from alltoall: on rank 0, the (loss|gradient) of"),
        ("plain", "starves_the_router", "differs from alltoall: on rank 0, the gradient of"),
        ("plain", "deepep", "cannot be checked on a CPU"),
        (QWEN, "alltoall", "needs a model whose experts divide among 2 ranks"),
    ],
)
def test_a_wrong_dispatcher_fails(kit, recipe, name, message):
    with pytest.raises(ConformanceError, match=message):
        kit.check_dispatcher(recipe, name, **WRONG)


def test_a_dispatcher_that_hangs_fails(kit):
    with pytest.raises(ConformanceError, match="No result after 3 s"):
        Conformance(timeout=3).check_dispatcher("plain", "skips_a_collective", **WRONG)


@pytest.mark.parametrize(
    ("name", "message"), [("drops_a_target", "changes training: at step 1"), ("fused_gdn", "needs an NVIDIA GPU")]
)
def test_a_wrong_speedup_fails(kit, name, message):
    with pytest.raises(ConformanceError, match=message):
        kit.check_speedup(QWEN, name, **WRONG)


def test_without_the_platform_the_kit_says_so(monkeypatch):
    monkeypatch.setenv("MEGAPLUG_DISABLE", "cpu")
    with pytest.raises(MegaplugError, match=r"runs on the platform cpu. Install its plugin"):
        Conformance().check_recipe(QWEN)


def test_one_string_of_overrides_is_refused():
    with pytest.raises(MegaplugError, match="are lists"):
        Conformance().train(QWEN, "train.train_iters=2")


PLUGGED = [Path(__file__).parents[1] / "support/plugged.py"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mean", "Return sums over tokens or samples, not means"),
        ("bare", "must return the summed loss"),
        ("detached", "returned a loss without a gradient"),
        ("clashing", "is named 'lr', as one of the run's own is"),
    ],
)
def test_a_wrong_objective_fails(kit, name, cause):
    with pytest.raises(ConformanceError, match=cause):
        kit.check_objective("qwen35_tiny_sft_thd_config", name, plugins=PLUGGED)


def test_a_callback_that_forgets_fails(kit):
    with pytest.raises(ConformanceError, match=r"at step 3, steps_seen is 1\.0 after a resume and 3\.0 without"):
        kit.check_callback("qwen35_tiny_sft_thd_config", "forgetful", plugins=PLUGGED)


def test_a_card_that_is_too_small_fails(kit):
    with pytest.raises(ConformanceError, match="does not run on t1000: Each GPU needs about"):
        kit.check_hardware("qwen35_text_2b_sft_thd_1gpu_h100_bf16_config", "t1000", plugins=PLUGGED)


def test_a_lazy_target_that_does_not_exist_fails(kit, tmp_path):
    (file := tmp_path / "typo.py").write_text(PLUGGED[0].read_text().replace(":model_config", ":modelconfig"))
    with pytest.raises(ConformanceError, match=r"the build of kda is lazy.* Did you mean model_config"):
        kit.check_imports(file)
