"""GRPO, distillation and the callback `eval`, as a user runs them."""

import json
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

SPIES = Path(__file__).with_name("rl_spies.py")
TOYS = Path(__file__).with_name("rl_toys.py")
FAMILIES = Path(__file__).parents[3] / "tests/support/toy_families.py"
LOW_TOKENS = f"{SPIES}:low_tokens"


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def many_sums(write):
    return write([{"question": f"What is {a} plus {b}?", "answer": a + b} for a in range(20) for b in range(10)])


def small_run(toy, data):
    return f"""hf_sft_config hf_model={toy()} objective=grpo rewards=[{LOW_TOKENS}] dataset.raw_train_data_path={data}
        dataset.prompts_per_step=5 dataset.answers_per_prompt=2 dataset.max_answer_tokens=6 model.seq_length=256
        train.global_batch_size=2 train.train_iters=5 optimizer.lr=0.02 --plugin {SPIES}""".split()


def test_train_with_a_reward_learns_it_and_exports_it(megaplug, toy, many_sums, tmp_path):
    out = tmp_path / "run"
    pattern = r"0*regex='\d${x}, <b>\\"
    words = ("dataset.max_answer_tokens=4", "optimizer.lr=0.02", "train.train_iters=24", "--out", out, "--json")
    result = megaplug("train", toy(), many_sums, "--reward", LOW_TOKENS, "--reward", pattern, *words)
    chosen = [each for choice in result.json()["choices"] for each in choice["overrides"]]
    assert {"dataset.answers_per_prompt=8", "dataset.prompts_per_step=4"} <= set(chosen)
    assert all(each in result.stderr for each in chosen)

    before, *_, after = (line["validation"] for line in read(out / "metrics.jsonl") if "validation" in line)
    assert before["reward"] < 0.4 and after["reward"] > 0.8 and after["loss"] == pytest.approx(-after["reward"])
    assert 0 < before["loss_standard_error"] < 0.2
    measure = ("--reward", LOW_TOKENS, "--max-tokens", "4", "--temperature", "1", "--out", tmp_path / "a", "--json")
    assert megaplug("eval", out, many_sums, *measure).json()["total"]["mean"] > 0.8

    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["settings"]["rewards"] == {"low_tokens": LOW_TOKENS, "regex": pattern}
    assert [manifest["components"][slot]["plugin"] for slot in ("generator", "reward.regex")] == ["rl", "rl"]
    assert manifest["proof"]["status"] == "match" and manifest["learns_from"] == "rewards"
    for line in read(out / "metrics.jsonl")[1:]:
        assert len(line["prompt_rewards"]) == 4 and sum(line["prompt_rewards"]) / 4 == pytest.approx(line["reward"])


def test_train_with_a_teacher_lowers_the_held_out_kl_by_a_third(megaplug, toy, many_sums, tmp_path):
    words = ("dataset.max_answer_tokens=4", "optimizer.lr=0.003", "train.train_iters=12", "checkpoint.save=null")
    result = megaplug("train", toy(), many_sums, "--teacher", toy(seed=1), *words, "--out", tmp_path / "run")
    assert result.status == 0, result.stderr
    before, *_, after = (line["validation"] for line in read(tmp_path / "run/metrics.jsonl") if "validation" in line)
    assert 0 < after["loss"] < before["loss"] * 2 / 3


@pytest.mark.slow
def test_a_killed_run_resumes_with_no_prompt_lost_or_repeated(megaplug, toy, sums, tmp_path):
    words = (*small_run(toy, sums), "checkpoint.save_interval=2")
    unbroken = megaplug.train(*words, "generator=recording", env={"RECORDS": str(tmp_path)})
    prompts = [tuple(row[0]) for step in read(tmp_path / "answers-0.jsonl") for row in step[::2]]
    assert len(set(prompts[:12])) == len(set(prompts[12:24])) == 12 and prompts[:12] != prompts[12:24]

    out = tmp_path / "run"
    assert "SIGKILL" in megaplug("run", *words, "callbacks=[kill]", "callbacks.kill.step=4", "--out", out).stderr
    assert "rewards: was" in megaplug("run", *words, "rewards=[exact]", "--out", out).error()
    resumed = megaplug.train(*words, out=out)
    assert [each["step"] for each in resumed.manifest["resumes"]] == [2]
    for name in ("loss", "grad_norm", "reward", "tokens"):
        assert resumed.column(name) == unbroken.column(name)
    assert read(out / "examples.jsonl") == read(unbroken.path / "examples.jsonl")


@pytest.mark.slow
def test_a_reward_that_fails_on_one_rank_loses_no_step(megaplug, toy, sums, tmp_path):
    """It fails in the rollout of step 2, in that of step 2 again after a resume, and in the validation of step 3."""
    words = (
        *small_run(toy, sums),
        *f"""rewards=[{SPIES}:unreachable] train.train_iters=4 dataset.validation_proportion=0.2
        validation.eval_interval=3 ddp.overlap_grad_reduce=true ddp.overlap_param_gather=true --nproc 2""".split(),
    )
    out = tmp_path / "run"
    for step, has_trained in [(1, True), (1, False), (3, True)]:
        error = megaplug("run", *words, "--out", out, env={"FAIL_AFTER": str(step)}).error()
        assert re.search(r"line \d+: the reward unreachable failed \(ConnectionError: the judge is down\)", error)
        assert (f"Step {step} is saved" in error) == has_trained
    resumed = megaplug.train(*words, out=out)
    assert [each["step"] for each in resumed.manifest["resumes"]] == [1, 1, 3]
    unbroken = megaplug.train(*words)
    for name in ("loss", "grad_norm", "reward", "tokens"):
        assert resumed.column(name) == unbroken.column(name)


@pytest.mark.slow
def test_a_mended_reward_resumes_only_when_allowed_and_the_step_is_recorded(megaplug, toy, sums, write, tmp_path):
    source = """
def score(completion_ids, trainer_state, **others):
    return [sum(ids) % 5 / (2 - trainer_state.global_step) for ids in completion_ids]
"""
    reward, out = write(source, "own.py"), tmp_path / "run"
    words = (*small_run(toy, sums), f"rewards=[{reward}:score]", "train.train_iters=3", "checkpoint.save_interval=1")
    assert "ZeroDivisionError" in megaplug("run", *words, "--out", out).error()
    reward.write_text(source.replace("2 -", "3 -"))
    change = "reward score (checksum of own.py and the modules that it imports from its folder)"
    error = megaplug("run", *words, "--out", out).error()
    assert f"{change}: was" in error and "--allow-changes" in error
    (resume,) = megaplug.train(*words, "--allow-changes", out=out).manifest["resumes"]
    assert (resume["step"], list(resume["changes"])) == (2, [change])
    assert "is complete at step 3" in megaplug("run", *words, "--out", out).stderr
    reward.write_text(source)
    assert f"{change}: was" in megaplug("run", *words, "--out", out).error()
    assert "no effect on its weights: reward score" in megaplug("run", *words, "--allow-changes", "--out", out).stderr


@pytest.mark.slow
def test_a_resume_refuses_a_teacher_whose_weights_have_changed(megaplug, toy, sums, tmp_path):
    teacher, out = shutil.copytree(toy(seed=1), tmp_path / "teacher"), tmp_path / "run"
    words = (*small_run(toy, sums), "objective=distill", f"objective.teacher={teacher}", "train.train_iters=3")
    for _ in range(2):
        run = megaplug.train(*words, "train.exit_interval=1", "--nproc", "2", out=out)
    assert len(run.metrics) == 2
    shutil.copy(toy(seed=2) / "model.safetensors", teacher)
    assert "has other weights than this run has learned from" in megaplug("run", *words, "--out", out).error()
    (tmp_path / "link").symlink_to(teacher)
    resumed = megaplug.train(*words, f"objective.teacher={tmp_path}/link", "--allow-changes", out=out)
    assert len(resumed.metrics) == 3 and "Done: from step 3 on, reward" in resumed.stderr


@pytest.mark.slow
def test_a_finished_run_that_is_lengthened_still_validates(megaplug, toy, sums, tmp_path):
    """Bridge counts on one validation off the interval, and such a run has two."""
    words = (*small_run(toy, sums), "dataset.validation_proportion=0.2", "validation.eval_interval=10")
    megaplug.train(*words, "train.train_iters=1", out=tmp_path / "run")
    run = megaplug.train(*words, "train.train_iters=2", "--allow-changes", out=tmp_path / "run")
    assert [line["step"] for line in run.lines if "validation" in line] == [0, 1, 2]


@pytest.mark.slow
def test_a_generator_with_stale_weights_stops_the_run(megaplug, toy, sums, tmp_path):
    words = (*small_run(toy, sums), "generator=stale", "checkpoint.save_interval=1", "--out", tmp_path / "run")
    assert "At step 2, the generator's log-probabilities differ" in megaplug("run", *words).error()
    assert [each.name for each in (tmp_path / "run/checkpoints").glob("iter_*")] == ["iter_0000001"]


def test_a_run_whose_rewards_all_tie_is_no_success(megaplug, toy, sums, tmp_path):
    words = (*small_run(toy, sums), "rewards=[exact]", "objective.max_tied_steps=2", "--out", tmp_path / "run")
    assert "In 2 steps, each prompt's answers all got the same reward" in megaplug("run", *words).error()


@pytest.mark.slow
def test_a_reward_validates_an_sft_run_from_step_0_and_stops_it_early(megaplug, toy, sums, write, tmp_path):
    """The run learns to write letters, so it loses the reward for digits."""
    chats = write([{"prompt": f"What is {a}?", "completion": "<b>no</b>" * 2} for a in range(40)], "chats.jsonl")
    run = megaplug.train(
        *f"""hf_sft_config hf_model={toy()} dataset.raw_train_data_path={chats} dataset.validation_proportion=0.2
        model.seq_length=64 train.global_batch_size=4 train.train_iters=20 optimizer.lr=0.02 validation.eval_interval=2
        rewards=['regex=\\d'] callbacks=[eval,early_stop] callbacks.eval.data={sums} callbacks.eval.max_tokens=8
        callbacks.eval.temperature=1 callbacks.early_stop.metric=eval_reward
        callbacks.early_stop.patience=2 dataset.num_workers=0 --nproc 2""".split()
    )
    rewards = {line["step"]: line["validation"]["eval_reward"] for line in run.lines if "validation" in line}
    best = run.manifest["best_step"]
    assert run.manifest["stopped"]["step"] == best + 4 and rewards[best] == max(list(rewards.values())[1:])
    exported = megaplug("export", run.path, "--step", "best", "--out", tmp_path / "best", "--json").json()
    losses = {line["step"]: line["validation"]["loss"] for line in run.lines if "validation" in line}
    assert exported["step"] == best != min(losses, key=losses.get)

    words = ("--reward", "regex=\\d", "--max-tokens", "8", "--temperature", "1", "--out", tmp_path / "a", "--json")
    assert 0 < rewards[0] == megaplug("eval", toy(), sums, *words).json()["total"]["mean"]
    assert [line["example"]["answer"] for line in read(run.path / "examples.jsonl")[:4]] == [
        line["answer"] for line in read(tmp_path / "a")[:4]
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rewards=none", "objective=grpo needs a reward"),
        ("rewards=['0*math']", "Every reward has the weight 0"),
        ("objective=cross_entropy", "nothing in this run generates answers"),
        ("objective=cross_entropy dataset=prompts", "Add objective=grpo or objective=distill"),
        ("dataset.answers_per_prompt=1", "must be 2 or more"),
        ("objective.temperature=0", "needs a temperature above 0"),
        ("dataset.num_workers=2", "would not hold"),
        ("dataset.max_answer_tokens=40", "Set model.seq_length="),
        ("dataset.max_answer_tokens=32768", "Lower dataset.max_answer_tokens to"),
        ("rewards=[regex]", "needs a pattern"),
        ("objective=distill", "needs a teacher"),
        ("callbacks=[eval]", "needs callbacks.eval.data=FILE"),
    ],
)
def test_a_wrong_setting_names_the_remedy(megaplug, toy, sums, words, message):
    result = megaplug("check", *small_run(toy, sums), *words.split())
    assert result.status == 1 and message in result.stdout + result.stderr and "Traceback" not in result.stderr


def test_check_names_a_record_that_a_reward_cannot_score(megaplug, toy, sums):
    result = megaplug("check", *small_run(toy, sums), "rewards=['exact=result']")
    assert "line 1: the reward exact cannot score it" in result.stdout


@pytest.mark.parametrize(
    ("second", "setting", "message"),
    [
        ({"question": "B?"}, "max_tokens=8", "line 2: the reward exact cannot score it"),
        ({"question": "B?", "answer": 2}, "max_tokens=32768", "Lower callbacks.eval.max_tokens to"),
    ],
)
def test_check_reads_all_prompts_of_the_callback_eval(megaplug, toy, sums, write, second, setting, message):
    prompts = write([{"question": "A?", "answer": 1}, second], "prompts.jsonl")
    words = ("rewards=[exact]", "dataset.validation_proportion=0.2", "callbacks=[eval]", f"callbacks.eval.{setting}")
    result = megaplug("check", *small_run(toy, sums), *words, f"callbacks.eval.data={prompts}")
    assert result.status == 1 and message in result.stdout


def test_a_reward_that_needs_a_missing_field_is_refused_before_the_model_loads(megaplug, toy, sums, write, tmp_path):
    """Only the second of the callback's records has the field, and that is enough."""
    reward = write("def by_level(level, **others): ...", "own.py")
    levels = write([{"question": "A?"}, {"question": "B?", "level": 1}], "levels.jsonl")
    words = (f"rewards=[{reward}:by_level]", "dataset.validation_proportion=0.2", "--out", tmp_path / "run")
    error = megaplug("run", *small_run(toy, sums), *words, "callbacks=[eval]", f"callbacks.eval.data={levels}").error()
    assert error.count("It needs level, which no record has") == 1 and "fields question, answer." in error
    assert not (tmp_path / "run/manifest.json").exists()


def test_a_signal_during_a_long_rollout_saves_the_step(megaplug, toy, sums, tmp_path):
    """The rank's stack stands still for longer than the watchdog allows a rank that hangs."""
    out = tmp_path / "run"
    result = megaplug("run", *small_run(toy, sums), f"rewards=[{SPIES}:slow_and_signalled]", "--out", out)
    assert result.status == 143, result.stderr
    assert (out / "checkpoints/iter_0000001").is_dir() and "stuck" not in result.stderr


def test_a_teacher_with_another_vocabulary_is_refused(megaplug, toy, sums, tmp_path):
    teacher = shutil.copytree(toy(), tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = megaplug("check", *small_run(toy, sums), "objective=distill", f"objective.teacher={teacher}")
    assert result.status == 1 and "another vocabulary than the student: 2 tokens, such as 'a'" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("change", ["new_tokens", "vision_tower"])
def test_the_engine_gets_the_trainers_weights(megaplug, toy, write, tmp_path, change):
    """A run stops if the engine lacks an update. With a new token, LoRA trains rows of a grown and padded matrix."""
    model = tmp_path / "model"
    megaplug.call(TOYS, f"save_with_{change}", folder=model)
    data = write([{"prompt": f"<calc>{a} plus {a}"} for a in range(10)])
    words = "peft=lora -tp 2 --nproc 2" if change == "new_tokens" else ""
    run = megaplug.train(*small_run(toy, data), f"hf_model={model}", "train.train_iters=3", *words.split())
    assert max(run.column("sampler_gap")) < 1e-5 < min(run.column("grad_norm"))
    assert ("token_rows" in run.manifest) == (change == "new_tokens")


@pytest.mark.slow
def test_each_experts_own_adapter_reaches_the_engine(megaplug, toy, sums, tmp_path):
    """gpt-oss stores its experts stacked and transposed. Bridge's own merge is wrong for each of the two."""
    model = megaplug.call(FAMILIES, "write", name="gpt_oss", folder=tmp_path / "model")
    words = "train.train_iters=2 checkpoint.save=null peft=lora peft.share_expert_adapters=false -ep 2 --nproc 2"
    run = megaplug.train(*small_run(toy, sums), f"hf_model={model}", *words.split())
    assert max(run.column("sampler_gap")) < 1e-4 < min(run.column("grad_norm"))


@pytest.mark.slow
def test_check_and_plan_count_the_engines_memory(megaplug):
    words = ("model=qwen35_9b", "model.seq_length=1024", "--on", "h100:8", "--json")
    grpo = ("objective=grpo", "rewards=[math]")
    sft, memory, with_vllm = (
        json.loads(megaplug("check", "hf_sft_config", *words, *more).stdout)["memory"]
        for more in (["speedups=[auto,shared_prefixes]"], (*grpo, "generator=transformers"), grpo)
    )
    state = memory["weights"] + memory["gradients"] + memory["optimizer"]
    assert memory["engine"] > 0 and memory["total"] == pytest.approx(sft["total"] + memory["engine"])
    assert memory["weights"] < memory["total"] - state < 1.25 * memory["weights"]
    assert with_vllm["total"] - state > memory["weights"] + 0.2 * memory["available"]
    # With TP 1 the state and the engine do not fit together, although SFT does.
    assert sft["total"] < sft["available"] * 0.95 < memory["total"]
    best, *_ = megaplug("plan", "hf_sft_config", *words, *grpo).json()
    assert best["memory_gib"] < sft["available"] * 0.95


def test_plan_takes_the_lengths_from_the_prompts(megaplug, toy, write):
    prompts = write([{"prompt": "x" * length} for length in (10, 30)])
    tokenizer = Tokenizer.from_file(str(toy() / "tokenizer.json"))
    texts = [f"<|im_start|>user\n{'x' * length}<|im_end|><|im_start|>assistant\n" for length in (10, 30)]
    mean_prompt = sum(len(tokenizer.encode(text).ids) for text in texts) / 2
    words = (toy(), "objective=grpo", f"rewards=[{LOW_TOKENS}]", f"dataset.raw_train_data_path={prompts}")
    fitting, overlong = (
        megaplug("plan", *words, f"dataset.max_answer_tokens={tokens}", "--on", "h100:1", "--json").json()[0]
        for tokens in (100, 5000)
    )
    assert fitting["sample_lengths"]["mean"] == mean_prompt + 99
    assert "lower dataset.max_answer_tokens" in overlong["sample_lengths"]["error"]


def test_an_engine_cannot_reuse_the_pool_of_cuda_graphs(megaplug):
    words = ("model=qwen35_2b", "model.seq_length=1024", "objective=grpo", "rewards=[math]", "--on", "h100:1", "--json")
    words = ("max_tokens_per_gpu=1024", "dataset.pad_to_max_length=true", *words)
    eager, graphs = (
        megaplug("check", "hf_sft_config", *words, f"speedups={each}").json()["memory"]
        for each in ("auto", "[auto,cuda_graphs]")
    )
    assert graphs["total"] - eager["total"] == pytest.approx(graphs["activations"]) and graphs["activations"] > 1


def test_a_teacher_that_does_not_fit_the_gpu_is_refused(megaplug, toy, sums, tmp_path):
    """This teacher's MLPs have 48 x 3 x 32 x 2^23 weights, which are 72 GiB in BF16."""
    teacher = shutil.copytree(toy(), tmp_path / "teacher")
    config = json.loads((teacher / "config.json").read_text())
    large = {"intermediate_size": 2**23, "num_hidden_layers": 48, "layer_types": None}
    (teacher / "config.json").write_text(json.dumps(config | large))
    words = ("objective=distill", f"objective.teacher={teacher}", "--on", "h100:1", "--json")
    report = json.loads(megaplug("check", *small_run(toy, sums), *words).stdout)
    assert report["memory"]["engine"] == pytest.approx(72 + 0.2 * 79.2 + 2 * 2, abs=0.5)
    assert "Each GPU's engine takes 91.9" in report["problems"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [("check --on h100:1 base_weights=fp8", "A generator cannot read the weights"), ("rehearse", "cannot rehearse it")],
)
def test_what_cannot_generate_is_refused_before_the_run(megaplug, words, message):
    result = megaplug(
        *words.split()[:1], "hf_peft_config", "model=qwen35_2b", "objective=grpo", "rewards=[math]", *words.split()[1:]
    )
    assert result.status == 1 and message in result.stdout + result.stderr


@pytest.mark.slow
def test_grpo_goes_on_from_an_sft_adapter_with_its_chat_template(megaplug, toy, sums, write, tmp_path):
    template = "{% for m in messages %}{{ m.role[0] + ':' + m.content + '<|im_end|>' }}{% endfor %}"
    template = write(template + "{% if add_generation_prompt %}a:{% endif %}", "short.jinja")
    words = ("train.train_iters=1", "optimizer.lr=0.02", "dataset.num_workers=0")
    sft = megaplug("train", toy(), sums, "--lora", f"dataset.chat_template={template}", *words, "--out", tmp_path / "a")
    assert sft.status == 0, sft.stderr
    words += ("--reward", LOW_TOKENS, "dataset.max_answer_tokens=4", "generator=recording", "--plugin", SPIES)
    grpo = megaplug("train", tmp_path / "a", sums, *words, "--out", tmp_path / "b", env={"RECORDS": str(tmp_path)})
    assert grpo.status == 0, grpo.stderr
    prompt = read(tmp_path / "answers-0.jsonl")[0][0][0]
    assert re.fullmatch(r"u:What is .*a:", Tokenizer.from_file(str(toy() / "tokenizer.json")).decode(prompt))
    assert (tmp_path / "b/model/chat_template.jinja").read_text() == template.read_text()

    assert megaplug("export", tmp_path / "b", "--adapter", "--out", tmp_path / "adapter").status == 0
    for model in ("b", "adapter"):
        flags = ("--reward", "exact", "--max-tokens", "4", "--temperature", "1", "--out", tmp_path / f"{model}.jsonl")
        assert megaplug("eval", tmp_path / model, sums, *flags).status == 0
    assert read(tmp_path / "adapter.jsonl") == read(tmp_path / "b.jsonl")


@pytest.mark.slow
def test_the_kl_terms_reference_is_the_adapter_that_the_run_continues_also_after_a_resume(
    megaplug, toy, sums, tmp_path
):
    words = (*small_run(toy, sums), "peft=lora", "train.train_iters=2", "scheduler.lr_decay_style=constant")
    first = megaplug.train(*words)
    words += ("objective.beta=0.1", f"checkpoint.load={first.path}/checkpoints", "checkpoint.finetune=true")
    unbroken = megaplug.train(*words, "--nproc", "2").column("kl")
    assert unbroken[0] < 1e-8 and unbroken[1] > 1e-4

    out = tmp_path / "run"
    megaplug.train(*words, "--nproc", "2", "train.exit_interval=1", out=out)
    (out / "starting_weights").rename(tmp_path / "kept")
    assert "Restore that folder" in megaplug("run", *words, "--nproc", "2", "--out", out).error()
    (tmp_path / "kept").rename(out / "starting_weights")
    assert megaplug.train(*words, "--nproc", "2", out=out).column("kl") == unbroken


def test_the_advice_on_a_steps_rows_and_on_epochs_can_be_followed(megaplug, toy, sums):
    words = ("hf_sft_config", f"hf_model={toy()}", "objective=grpo", "rewards=[math]", "--on", "h100:8")
    words += (f"dataset.raw_train_data_path={sums}", "model.seq_length=1024", "dataset.max_answer_tokens=130")
    refusal = megaplug("check", *words, "train.global_batch_size=8")
    advice = re.search(r"train.global_batch_size=\d+(?=, or lower)", refusal.stdout + refusal.stderr)[0]
    checked = megaplug("check", *words, advice)
    assert advice == "train.global_batch_size=16" and "Set train.train_iters to train on" in checked.stdout


def test_a_refusal_offers_no_rounded_weights_beside_a_generator(megaplug):
    refusal = megaplug("plan", "qwen35_9b", "--lora", "--on", "l40s:1", "objective=grpo", "rewards=[math]").error()
    assert "No layout fits" in refusal and "base_weights" not in refusal
