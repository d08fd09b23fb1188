"""`megaplug plan`, and the nearest plan that `check` and `run` give."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from megaplug_qwen35.sizes import SAMPLE

SEARCHES = Path(__file__).with_name("searches.py")
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"}  # 7B by default
COMPONENT = """
from dataclasses import replace
from core_hooks import Speedup, hookimpl

@hookimpl
def megaplug_speedups():
    yield Speedup(name="halved", work=lambda machine, config, work: replace(work, products=work.products / 2))
    yield Speedup(name="forgetful", work=lambda machine, config, work: None)
"""
ONE_GPU = """
from core_hooks import Hardware, Machine, hookimpl
from core_hooks.verbs.train import choose

choose.this_machine = lambda: Machine.described(Hardware.parse("rtx4090:1"))

@hookimpl
def megaplug_speedups():
    return ()
"""


def folder_with(path, config):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    save_file({}, path / "model.safetensors")
    return path


def test_each_command_can_be_pasted_and_passes_check(megaplug, tmp_path):
    folder = folder_with(tmp_path / "my $model; x", LLAMA)
    result = megaplug("plan", folder, "--on", "a100-40gb:4", "--seq-length", "8192")
    commands = [words for line in result.stdout.splitlines() if (words := shlex.split(line, comments=True))]
    assert len(commands) == 3 and "GiB of CPU memory" in result.stdout and "Add the data" in result.stderr
    assert "# The speeds assume that each sample fills a row of 8,192 tokens, since no data is named." in result.stdout
    for program, verb, *words in commands:
        assert [program, verb, *words[:3]] == [
            *("megaplug", "run", "hf_sft_config", f"hf_model={folder}", "model.seq_length=8192")
        ]
        report = megaplug("check", *words, "--on", "a100-40gb", "--json").json()
        assert report["hardware"] == "a100-40gb:4" and f"{report['memory']['total']:.1f} GiB a GPU" in result.stdout


def test_json_is_a_list_of_plans_and_several_nodes_take_sbatch(megaplug):
    plans = megaplug(
        "plan", "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config", "--lora", "8", "--on", "h100:16", "--json"
    ).json()
    assert {"peft.dim=8", "peft.alpha=8"} <= set(plans[0]["overrides"])
    speeds = [plan["tokens_per_second"] for plan in plans]
    assert len(plans) == 3 and speeds == sorted(speeds, reverse=True)
    report = megaplug("check", plans[0]["recipe"], *plans[0]["overrides"], "--on", "h100:16", "--json").json()
    assert report["memory"]["total"] == plans[0]["memory_gib"]
    assert report["memory"]["trainable_parameters"] < report["memory"]["parameters"] / 10
    assert "--nodes=2" in megaplug(*shlex.split(plans[0]["command"])[1:]).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("qwen35_9b --on rtx4090", "The fewest GPUs that would do: 4 (rtx4090:4). LoRA would fit on 1: add --lora."),
        ("qwen35_2b --on h100 optimizer.optimizer=muon", "cannot be sized, since its optimizer is muon"),
        ("qwen35_2b --on h100 train.global_batch_size=0", "train.global_batch_size is 0"),
        ("qwen35_2b --on cpu", "--on h100:8"),
        ("qwen35_2b --on h100 --seq-length 0", "--seq-length must be at least 1"),
        ("qwen3_5_2b --on h100", "Did you mean qwen35_2b"),
        ("./absent --on h100", "does not exist"),
    ],
)
def test_refusals(megaplug, words, message):
    result = megaplug("plan", *words.split(), "--json")
    assert message in result.error() and not result.stdout


def test_a_refusal_names_the_longest_row_that_fits(megaplug):
    words = ("plan", "qwen35_9b", "--lora", "--on", "a100-40gb:1", "--seq-length", "262144")
    length = int(re.search(r"would fit on 1: add model.seq_length=(\d+)\.", megaplug(*words).error())[1])
    assert megaplug(*words, f"model.seq_length={length}").status == 0
    assert f"Rows of up to {length:,} tokens" in megaplug(*words, f"model.seq_length={length + 1024}").error()


def test_a_refusal_names_rounded_weights_with_shorter_rows_if_it_takes_both(megaplug):
    words = ("plan", "qwen35_27b", "--lora", "--on", "rtx4090:1", "--seq-length", "32768")
    advice = re.search(r"would fit: add (base_weights=nf4 model.seq_length=\d+)\.", megaplug(*words).error())[1]
    assert megaplug(*words, *advice.split()).status == 0


def test_a_refusal_says_how_many_samples_a_shorter_row_would_not_hold(megaplug, tmp_path):
    """The toy's tokenizer has a token for each byte."""
    model = folder_with(tmp_path / "model", LLAMA)
    shutil.copytree(SAMPLE / "tokenizer", model, dirs_exist_ok=True)
    records = [{"prompt": f"{index}?", "response": "2" * length} for index, length in enumerate((9, 9, 9, 120_000))]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = ("--lora", "--on", "rtx4090:1", "--seq-length", "131072", f"dataset.raw_train_data_path={data}")
    assert "About 25% of your samples are longer; dataset.overlong=truncate" in megaplug("plan", model, *words).error()

    # A sample that is too long for the job's own row counts too.
    data.write_text("\n".join(map(json.dumps, [*records, {"prompt": "4?", "response": "2" * 140_000}])))
    assert "About 40% of your samples are longer" in megaplug("plan", model, *words, "dataset.overlong=drop").error()


@pytest.mark.parametrize(("model", "condition"), [("qwen35_9b", "With LoRA"), ("qwen35_27b", "On rounded weights")])
def test_a_refusal_of_full_training_names_a_job_that_one_card_takes(megaplug, model, condition):
    words = ("plan", model, "--on", "rtx4090:1", "--seq-length", "131072")
    pattern = rf"{condition}, rows of .*? would fit: add (--lora .*?\d)\. That takes (\d+) GiB of CPU memory"
    advice, cpu_gib = re.search(pattern, megaplug(*words).error()).groups()
    (best,) = megaplug(*words, *advice.split(), "--json").json()
    assert math.ceil(best["host_memory_gib"]) == int(cpu_gib)


def with_samples(tmp_path, length, **config):
    """Return a Llama of 7B whose tokenizer has a token for each byte, and a file of samples of about that length."""
    model = folder_with(tmp_path / "model", LLAMA | config)
    shutil.copytree(SAMPLE / "tokenizer", model, dirs_exist_ok=True)
    records = [{"prompt": f"{index}?", "response": "2" * length} for index in range(4)]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return model, data


def test_no_rounding_is_offered_if_a_shorter_row_holds_every_sample(megaplug, tmp_path):
    model, data = with_samples(tmp_path, 9000)
    words = ("plan", model, "--lora", "--on", "rtx4090:1", "--seq-length", "65536")
    assert "base_weights" in megaplug(*words).error()
    error = megaplug(*words, f"dataset.raw_train_data_path={data}").error()
    assert "Every sample fits in such a row." in error and "base_weights" not in error


def test_samples_beyond_the_models_positions_get_the_remedy_from_plan_and_train(megaplug, tmp_path):
    model, data = with_samples(tmp_path, 3000, max_position_embeddings=2048)
    remedy = "set max_position_embeddings to 4096, and scale RoPE"
    words = ("plan", model, "--lora", "--on", "h100:1", f"dataset.raw_train_data_path={data}")
    assert remedy in megaplug(*words, "--seq-length", "8192").stderr
    assert remedy not in megaplug(*words, "--seq-length", "2048").stderr
    assert remedy in megaplug("train", model, data, "--out", tmp_path / "run", "--dry-run").error()


def test_the_users_own_tp_gets_sequence_parallelism_as_a_searched_one_does(megaplug):
    words = "plan qwen35_35b_a3b --lora --on h100:2 model.tensor_model_parallel_size=2 --json"
    assert "model.sequence_parallel=true" in megaplug(*words.split()).json()[0]["overrides"]


def test_train_prints_the_users_whole_command_with_their_text_quoted(megaplug, tmp_path):
    """The user's FP8 is too large, so the command has NF4 in its place."""
    model = folder_with(tmp_path / "it's $(a); b", LLAMA | {"num_hidden_layers": 160})
    shutil.copytree(SAMPLE / "tokenizer", model, dirs_exist_ok=True)
    (data := tmp_path / "my `data`.jsonl").write_text(json.dumps({"prompt": "1+1?", "response": "2"}))
    given = ["train", model, data, "env_vars.HF_TOKEN=hf_secret", "base_weights=fp8", "--lora=8", "--seq-length=2048"]
    (card := tmp_path / "card.py").write_text(ONE_GPU)
    flags = [f"--plugin={card}", "--out", tmp_path / "a run", "--dry-run"]
    *_, sentences, _, command = megaplug(*given, *flags).error().splitlines()
    assert sentences.endswith("would fit on 1: add base_weights=nf4. --ignore-memory tries anyway.")
    wanted = ["megaplug", *given[:3], "env_vars.HF_TOKEN=<hidden>", *given[5:], *flags, "base_weights=nf4"]
    assert command == f"  {shlex.join(map(str, wanted))}"


def test_latent_attention_and_gemma_4_get_layouts_that_they_can_run(megaplug, tmp_path):
    glm = {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"]}
    gemma = {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]}
    words = [[f"hf_model={folder_with(tmp_path / each['model_type'], each)}"] for each in (glm, gemma)]
    # With a single row, only PP and CP could use more GPUs than Gemma's eight heads do.
    one_row = [*words[1], "train.global_batch_size=1"]
    cases = [["hf_sft_config", *each] for each in ((words[0], "h100:8"), (words[1], "h100:2"), (one_row, "h100:16"))]
    latent, dense, too_many = megaplug.call(SEARCHES, "searches", cases=cases)
    for found in (latent, dense):
        assert found["check"]["ok"] and found["check"]["memory"]["total"] == found["memory_gib"]
    assert "Of your 16, it can use 8" in too_many["refusal"]


def test_a_sliding_window_makes_long_rows_faster(megaplug, tmp_path):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "num_hidden_layers": 2}
    folders = [folder_with(tmp_path / str(size), mistral | {"sliding_window": size}) for size in (None, 32768, 512)]
    words = ["model.seq_length=32768", "dataset=mock", "train.num_epochs=null", "train.train_iters=10"]
    cases = [["hf_sft_config", [f"hf_model={folder}", *words], "h100:1"] for folder in folders]
    none, whole, short = (each["tokens_per_second"] for each in megaplug.call(SEARCHES, "searches", cases=cases))
    assert none == whole < 0.8 * short


def test_a_component_states_its_effect_on_speed(megaplug, tmp_path):
    (plugin := tmp_path / "halving.py").write_text(COMPONENT)
    stock, halved, forgetful = (
        megaplug("plan", "qwen35_2b", f"speedups={name}", "--on", "h20", "--plugin", plugin, "--json")
        for name in ("none", "halved", "forgetful")
    )
    assert 1.5 < halved.json()[0]["tokens_per_second"] / stock.json()[0]["tokens_per_second"] < 2
    assert f"--plugin={plugin}" in halved.json()[0]["command"]
    assert "The `work` of forgetful returned None" in forgetful.error()


def test_check_and_run_give_the_nearest_plan_that_fits(megaplug, tmp_path):
    recipe, own = "qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config", "model.pipeline_model_parallel_size=1"
    (problem,) = json.loads(megaplug("check", recipe, own, "--on", "h100:8", "--json").stdout)["problems"]
    added = shlex.split(problem.partition("of CPU memory a node. Add: ")[2])
    assert added and all(word.startswith("optimizer.") for word in added)
    assert "CPU memory for offload" in megaplug("check", recipe, own, *added, "--on", "h100:8").stdout
    assert problem == megaplug.call(SEARCHES, "refusal_of_run", recipe=recipe, words=[own], on="h100:8", out=tmp_path)


def test_a_rehearsal_takes_a_plan_with_offload_and_says_that_it_left_that_out(megaplug):
    words = "optimizer.optimizer_cpu_offload=true optimizer.optimizer_offload_fraction=0.3"
    words += " model.recompute_granularity=full model.recompute_method=block model.recompute_num_layers=60"
    report = megaplug("rehearse", "hf_sft_config", "model=qwen35_35b_a3b", *words.split(), "--json").json()
    assert report["ok"] and "optimizer.optimizer_cpu_offload=False" in " ".join(report["replaced"])
