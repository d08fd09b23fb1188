"""Where Bridge or Core would compute another model than transformers, megaplug computes transformers' or refuses."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from core_hooks import MegaplugError
from megaplug_qwen35.sizes import SAMPLE

pytestmark = pytest.mark.slow

CLOSE = {"abs": 2e-5}
ONE_STEP = ("train.train_iters=1", "checkpoint.save=null")
LORA = ("peft.dim=8", "peft.alpha=8")
TP = ("model.tensor_model_parallel_size=2", "model.sequence_parallel=true", "--nproc", 2)

AFTER_POST_NORM = "upstream.mends.norms:move_post_norms_after_adapters"
PARTIAL_YARN = "upstream.mends.yarn:rotate_only_rotary_channels"
ROPE = "builtin.hf_settings:carry_rope_scaling"
WINDOWS = "builtin.hf_settings:carry_sliding_windows"

LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = LINEAR | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
PARTIAL = {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 8}

# A toy, what its config has, and the mend without which Megatron computes something else.
SETTINGS = {
    "post-norm epsilon": ("gemma3_text", {"rms_norm_eps": 0.05}, "upstream.mends.norms:set_post_norm_epsilon"),
    "latent epsilon": ("deepseek_v3", {"rms_norm_eps": 0.05}, "upstream.mends.norms:set_latent_norm_epsilon"),
    "no query compression": ("deepseek_v3", {"rms_norm_eps": 0.05, "q_lora_rank": None}, None),
    "partial YaRN, hybrid": ("qwen35_yarn", {}, PARTIAL_YARN),
    "partial YaRN": ("glm45", {"rope_parameters": YARN}, PARTIAL_YARN),
    "attention factor": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4.0}}, ROPE),
    "mscale alone": ("llama", {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0.0}}, ROPE),
    "another YaRN": ("gpt_oss", {"rope_parameters": YARN}, ROPE),
    "no YaRN": ("gpt_oss", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, ROPE),
    "linear RoPE": ("mistral", {"rope_parameters": LINEAR}, ROPE),
    "linear RoPE, hybrid": ("qwen35", {"rope_parameters": LINEAR | PARTIAL}, ROPE),
    "llama3 RoPE": ("qwen2", {"rope_parameters": LLAMA3}, ROPE),
    "some layers' window": ("qwen2", WINDOW | {"max_window_layers": 1}, WINDOWS),
    "all layers' window": ("qwen3_moe", WINDOW | {"norm_topk_prob": False}, WINDOWS),
    "layer types of gpt-oss": ("gpt_oss", {"layer_types": [FULL, SLIDING]}, WINDOWS),
    "layer types of Gemma": (
        "gemma3_text",
        {"layer_types": [SLIDING, FULL] * 3},
        "builtin.hf_settings:carry_gemma_layer_types",
    ),
    "SwiGLU limit": ("gpt_oss", {"swiglu_limit": 0.5}, "builtin.hf_settings:carry_swiglu_limit"),
    "shared experts": ("glm45", {"n_shared_experts": 2}, None),
    "Nemotron's epsilon": ("nemotron_h", {"layer_norm_epsilon": 0.05}, "upstream.mends.norms:set_mamba_norm_epsilon"),
}


@pytest.mark.parametrize(("name", "changes", "mend"), SETTINGS.values(), ids=SETTINGS)
def test_a_setting_is_computed_as_in_transformers(bench, name, changes, mend):
    toy = bench.toy(name, **changes)
    (expected,) = bench.judge(toy)
    assert bench.run("hf_sft_config", toy, *ONE_STEP).validations[0] == pytest.approx(expected, **CLOSE)
    if mend:
        unmended = bench.try_run("hf_sft_config", toy, *ONE_STEP, out=bench.new_path(), without=[mend])
        assert "differs from transformers" in unmended.error()


def test_a_corrected_setting_is_exported(bench):
    run = bench.train(bench.toy("qwen2", **WINDOW, max_window_layers=1, rope_parameters=LINEAR))
    assert bench.judge(run.path / "model") == pytest.approx(run.validations[-1:], **CLOSE)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gemma3", (*TP, "model.recompute_granularity=selective", "model.recompute_modules=[mlp]")),
        ("gemma4_moe", (*TP, "model.expert_tensor_parallel_size=1")),
        ("gemma4_small", TP),
        ("gpt_oss", (*TP, "model.expert_tensor_parallel_size=1", "model.expert_model_parallel_size=2")),
    ],
)
def test_lora_with_sequence_parallelism_is_exported_as_trained(bench, name, overrides):
    toy = bench.toy(name)
    run = bench.train(toy, "--lora", 8, *overrides)
    first, *_, last = run.validations
    losses = bench.judge(toy, run.path / "model", bench.export(run, "--adapter"))
    assert losses == pytest.approx([first, last, last], **CLOSE)


@pytest.mark.parametrize("recipe", ["hf_sft_config", "hf_peft_config"])
def test_a_dense_gemma_4_resumes(bench, recipe):
    toy = bench.toy("gemma4_small")
    stopped = bench.run(recipe, toy, "train.exit_interval=2")
    assert bench.run(recipe, toy, out=stopped.path).validations[-1] == bench.run(recipe, toy).validations[-1]


def as_released(run):
    manifest = json.loads((run.path / "manifest.json").read_text())
    del manifest["first_release"]
    (run.path / "manifest.json").write_text(json.dumps(manifest | {"megaplug": "0.5.2"}))
    for checkpoint in run.path.glob("checkpoints/iter_*"):
        (checkpoint / "provenance.json").unlink()
        (checkpoint / "checksums.json").unlink()
    return run


@pytest.mark.parametrize(("name", "fault"), [("gemma3_text", "after their post-norms"), ("qwen35_yarn", "YaRN")])
def test_a_run_of_an_earlier_release_keeps_its_function_and_is_not_exported(bench, name, fault):
    toy, unmended = bench.toy(name), ["upstream.mends:mend_model", "training.proof:Proof._run"]
    whole = bench.run("hf_peft_config", toy, *LORA, without=unmended)
    stopped = as_released(bench.run("hf_peft_config", toy, *LORA, "train.exit_interval=1", without=unmended))

    # A copy has no manifest above it. The script stops after one step, and a new run continues its checkpoint.
    copy = bench.new_path()
    shutil.copytree(stopped.path / "checkpoints", copy / "checkpoints")
    words = bench.run_words(toy, *LORA, "train.exit_interval=2")
    (losses,) = bench.megaplug.call(__file__, "scripted", on_ranks=1, out=copy, words=words)
    assert losses == pytest.approx(whole.losses[1:2], rel=1e-5)
    continued = bench.run("hf_peft_config", toy, *LORA, f"checkpoint.load={copy}/checkpoints")
    assert continued.validations[-1] == pytest.approx(whole.validations[-1], **CLOSE)
    assert fault in bench.megaplug("export", continued.path, "--out", bench.new_path()).error()

    resumed = bench.run("hf_peft_config", toy, *LORA, out=stopped.path)
    assert resumed.validations[-1] == whole.validations[-1]
    assert fault in resumed.stderr and "cannot be exported" in resumed.stderr
    for flags in ([], ["--adapter"]):
        assert fault in bench.megaplug("export", resumed.path, *flags, "--out", out := bench.new_path()).error()
        assert not out.exists()


def test_an_earlier_releases_adapters_before_the_post_norms_are_exported(bench):
    targets = "peft.target_modules=[linear_qkv,linear_fc1]"
    run = as_released(bench.run("hf_peft_config", bench.toy("gemma3_text"), *LORA, targets))
    assert bench.judge(bench.export(run)) == pytest.approx(run.validations[-1:], **CLOSE)


def test_adapters_after_the_post_norm_would_be_another_model(bench):
    run = bench.run("hf_peft_config", bench.toy("gemma3_text"), *LORA, without=[AFTER_POST_NORM])
    mended = bench.run("hf_peft_config", bench.toy("gemma3_text"), *LORA)
    assert abs(run.validations[-1] - mended.validations[-1]) > 1e-3


def scripted(out, words):
    """The training losses of Bridge's own `finetune`."""
    from unittest import mock

    from megatron.bridge.training import train
    from megatron.bridge.training.finetune import finetune

    from core_hooks.script import load_recipe

    # Bridge exits at `train.exit_interval`.
    with mock.patch.object(train, "training_log", wraps=train.training_log) as log, contextlib.suppress(SystemExit):
        finetune(*load_recipe("hf_peft_config", words, out=out))
    return [float(call.args[0]["lm loss"]) for call in log.call_args_list]


def test_a_script_trains_the_mended_model(bench):
    toy = bench.toy("gemma3")
    words = bench.run_words(toy, *LORA)
    out, losses = bench.new_path(), []
    for pause in (["train.exit_interval=2"], []):
        losses += bench.megaplug.call(__file__, "scripted", on_ranks=1, out=out, words=words + pause)[0]
    run = bench.run("hf_peft_config", toy, *LORA)
    assert losses == pytest.approx(run.losses, rel=1e-5)

    # The same words resume a run that began from another checkpoint, and do not start it over.
    going_on = (*LORA, f"checkpoint.load={run.path}/checkpoints", "checkpoint.finetune=true")
    stopped = bench.run("hf_peft_config", toy, *going_on, "train.exit_interval=2")
    (losses,) = bench.megaplug.call(
        __file__, "scripted", on_ranks=1, out=stopped.path, words=bench.run_words(toy, *going_on)
    )
    assert losses == pytest.approx(bench.run("hf_peft_config", toy, *going_on).losses[2:], rel=1e-5)


def refusal_of_script(out, words):
    from core_hooks.script import load_recipe

    with pytest.raises(MegaplugError) as refusal:
        load_recipe("hf_sft_config", words, out=out)
    return str(refusal.value)


def test_a_config_is_not_corrected_in_mid_run(bench):
    toy, unmended = bench.toy("mistral", rope_parameters=LINEAR), [ROPE, "training.proof:Proof._run"]
    old = as_released(bench.run("hf_sft_config", toy, "checkpoint.save_interval=2", without=unmended))
    load = f"checkpoint.load={old.path}/checkpoints/iter_0000002"
    keep = "model.seq_len_interpolation_factor=null"
    assert bench.try_run("hf_sft_config", toy, load, out=bench.new_path()).error().strip().endswith(f"add {keep}")
    refusal = bench.megaplug.call(__file__, "refusal_of_script", out=old.path, words=bench.run_words(toy))
    assert refusal.endswith(f"add {keep}")
    assert bench.run("hf_sft_config", toy, load, keep).validations[-1] == old.validations[-1]


def test_exaone_4_trains_on_packed_rows(bench):
    toy = bench.toy("exaone4")
    run = bench.train(toy, "--lora", 8)
    assert bench.judge(toy, run.path / "model") == pytest.approx([run.validations[0], run.validations[-1]], **CLOSE)


def edited(bench, name, **changes):
    """A copy of a toy, with `changes` to the config of its text model."""
    folder = Path(shutil.copytree(bench.toy(name), bench.new_path()))
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def problems(bench, folder, *overrides):
    checked = bench.megaplug("check", "hf_sft_config", f"hf_model={folder}", *overrides, "--on", "h100:4", "--json")
    assert checked.status != 0
    return json.loads(checked.stdout)["problems"]


LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"attention_bias": True}, "attention_bias=true"),
        ("mistral", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("qwen2", {"rope_parameters": LONGROPE}, "longrope"),
        ("qwen3", {"rope_parameters": LLAMA3 | {"high_freq_factor": 2.0}}, "high_freq_factor=2.0"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers=[0]"),
        ("qwen35", {"attention_bias": True}, "attention_bias=true"),
        ("nemotron_h", {"use_bias": True}, "use_bias=true"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("glm45", {"norm_topk_prob": False}, "norm_topk_prob=false"),
        ("deepseek_v3", {"num_experts_per_tok": 2}, "num_experts_per_tok=2 with topk_group=2"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
    ],
)
def test_a_setting_that_megatron_lacks_is_refused_in_one_line(bench, name, changes, named):
    (line,) = problems(bench, edited(bench, name, **changes))
    assert named in line


def test_train_refuses_it_too(bench):
    folder, out = edited(bench, "gemma3", final_logit_softcapping=30.0), bench.new_path()
    (line,) = bench.megaplug("train", folder, SAMPLE / "sums.jsonl", "--out", out).error().splitlines()
    assert "final_logit_softcapping=30.0" in line and not (out / "metrics.jsonl").exists()


@pytest.mark.parametrize(("model_type", "architecture"), [("phi", "PhiForCausalLM"), ("own", "OwnForCausalLM")])
def test_an_architecture_that_bridge_lacks_is_refused_in_one_line(bench, model_type, architecture):
    folder = edited(bench, "mistral", model_type=model_type, architectures=[architecture])
    checked = bench.megaplug("check", "hf_sft_config", f"hf_model={folder}", "--on", "h100")
    for result in (checked, bench.megaplug("train", folder, SAMPLE / "sums.jsonl", "--out", bench.new_path())):
        (line,) = result.error().splitlines()
        assert f"{architecture}, which Megatron-Bridge cannot build" in line


@pytest.mark.parametrize(
    ("name", "override", "cause"),
    [
        ("gemma4", "model.pipeline_model_parallel_size=2", "as one stage"),
        ("gemma4_moe", "model.context_parallel_size=2", "whole samples"),
        ("gpt_oss", "model.context_parallel_size=4", "sliding-window attention"),
    ],
)
def test_a_layout_that_the_attention_lacks_is_refused(bench, name, override, cause):
    assert any(cause in each for each in problems(bench, bench.toy(name), override))


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("falcon_h1", [], "Falcon-H1 takes no packed rows"),
        ("qwen3_moe", ["peft=lora", "peft.experts_shared_outer_loras=true"], "Bridge cannot save the adapters"),
    ],
)
def test_what_bridge_would_crash_on_is_refused(bench, name, overrides, cause):
    (line,) = problems(bench, bench.toy(name), *overrides)
    assert cause in line


def test_a_layer_that_rejects_packed_rows_stops_the_run_in_one_line(bench):
    unmended = ["upstream.mends.exaone4:use_te_attention"]
    (line,) = (
        bench.try_run("hf_sft_config", bench.toy("exaone4"), out=bench.new_path(), without=unmended)
        .error()
        .splitlines()
    )
    assert "cannot run this model on packed rows" in line


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss"])
def test_windows_and_sinks_get_the_context_parallelism_that_has_them(bench, name):
    shown = bench.megaplug.show("hf_sft_config", f"hf_model={bench.toy(name)}")
    assert shown["config"]["model"]["cp_comm_type"] == "a2a"
