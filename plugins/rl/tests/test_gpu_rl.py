"""GRPO, distillation and `eval` on a GPU, in BF16. One GPU is enough, since the ranks can share it.

They need `megaplug setup --vllm`. Some need the folder of SmolLM2-135M-Instruct in MEGAPLUG_REAL_MODEL.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from megaplug_rl.engines.vllm.environment import ENVIRONMENT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not ENVIRONMENT.python(), reason="needs `megaplug setup --vllm`")]

SPIES = Path(__file__).with_name("rl_spies.py")
TOYS = Path(__file__).with_name("rl_toys.py")
MAX_GAP = 0.1
SP = "model.sequence_parallel=true"


@pytest.fixture
def real_model():
    return os.environ.get("MEGAPLUG_REAL_MODEL") or pytest.skip("needs SmolLM2-135M-Instruct in MEGAPLUG_REAL_MODEL")


@pytest.fixture(scope="module")
def wide_toy(gpu_megaplug, tmp_path_factory):
    """Return the folder of a few layers of a family, with heads of the real sizes."""

    @cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp("wide") / family
        gpu_megaplug.call(TOYS, "save_wide_toy", family=family, folder=folder)
        return folder

    return folder_of


@pytest.fixture
def uneven(write):
    """With these prompts, the ranks' rows have different lengths."""
    return write([{"prompt": f"What is {a} plus{' one more' * (a * a % 13)}?"} for a in range(24)])


def grpo(model, data):
    return f"""hf_sft_config hf_model={model} objective=grpo rewards=[{SPIES}:arbitrary] train.train_iters=3
        dataset.raw_train_data_path={data} dataset.prompts_per_step=4 dataset.answers_per_prompt=2
        dataset.max_answer_tokens=6 model.seq_length=512 train.global_batch_size=2 checkpoint.save=null
        optimizer.lr=1e-4 --plugin {SPIES}""".split()


def larger_grpo(model, data, more=""):
    """Its updates move the log-probabilities so far that an engine with stale weights would exceed the gap."""
    rate = 1e-2 if "lora" in more else 1.5e-4 if "nemotron" in model.name else 1e-3
    words = f"""dataset.prompts_per_step=8 dataset.answers_per_prompt=4 dataset.max_answer_tokens=24
        model.seq_length=2048 train.global_batch_size=4 optimizer.lr={rate} objective.max_gap={MAX_GAP} {more}"""
    return [*grpo(model, data), *words.split()]


def saving(words):
    return [word for word in words if word != "checkpoint.save=null"]


def show(run, *names):
    print({name: [round(value, 4) for value in run.column(name)] for name in ("sampler_gap", *names)})


@pytest.mark.parametrize("lora", ["", "peft=lora"])
def test_auto_takes_vllm_and_it_follows_the_trainer(gpu_megaplug, real_model, sums, lora):
    run = gpu_megaplug.train(*grpo(real_model, sums), "objective.beta=0.1", *lora.split())
    show(run, "kl")
    assert run.manifest["components"]["generator"]["name"] == "vllm"
    assert max(run.column("sampler_gap")) < MAX_GAP and run.column("kl")[0] < 0.01 < run.column("kl")[-1]


def test_a_student_has_no_divergence_from_itself_until_it_moves(gpu_megaplug, real_model, sums):
    words = f"objective=distill objective.teacher={real_model} optimizer.lr=1e-3".split()
    run = gpu_megaplug.train(*grpo(real_model, sums), *words)
    show(run, "loss")
    assert abs(run.column("loss")[0]) < 0.01 < 0.1 < run.column("loss")[-1]


def test_eval_gets_the_greedy_answers_of_transformers(gpu_megaplug, real_model, sums, tmp_path):
    """In BF16, a near tie may send an answer another way."""

    def answers(generator):
        out = tmp_path / f"{generator}.jsonl"
        words = ("--reward", "regex=e", "--max-tokens", "8", "--generator", generator, "--out", out, "--json")
        gpu_megaplug("eval", real_model, sums, *words).json()
        return [json.loads(line)["answer"] for line in out.read_text().splitlines()]

    pairs = list(zip(answers("vllm"), answers("transformers"), strict=True))
    print(pairs)
    assert sum(ours == theirs for ours, theirs in pairs) >= 0.75 * len(pairs) and len(set(pairs)) > 1


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("nemotron", ""),
        ("latent_nemotron", "peft=lora"),
        ("qwen35", "peft=lora"),
        ("nemotron", "peft=lora generator=transformers"),
        ("qwen3", "generator=transformers"),
    ],
)
def test_an_engine_generates_and_scores_as_the_trainer_computes(gpu_megaplug, wide_toy, uneven, family, words):
    """The reference's engine has the folder's weights, and the sampler has the trainer's."""
    run = gpu_megaplug.train(*larger_grpo(wide_toy(family), uneven, words), "objective.beta=0.01")
    show(run, "kl")
    assert max(run.column("sampler_gap")) < MAX_GAP
    assert run.column("kl")[0] < 0.01 and run.column("kl")[-1] > 0.03


@pytest.mark.parametrize(
    ("family", "words", "layout"),
    [
        ("qwen3", "", f"-tp 2 -cp 2 {SP} --nproc 4"),
        ("qwen3", "", "-pp 2 --nproc 2"),
        ("qwen3", "peft=lora", "--nproc 2"),
        ("nemotron", "", "-ep 2 --nproc 2"),
    ],
)
def test_engines_on_several_ranks_follow_the_trainer(gpu_megaplug, wide_toy, uneven, family, words, layout):
    """Rounding may change a few of the answers, so the first gradient is only near that of one rank."""
    common = larger_grpo(wide_toy(family), uneven, words)
    run = gpu_megaplug.train(*common, *layout.split(), "--share-gpus")
    show(run, "grad_norm", "entropy")
    assert max(run.column("sampler_gap")) < MAX_GAP
    single = gpu_megaplug.train(*common, "train.train_iters=1")
    show(single, "grad_norm", "entropy")
    assert run.column("grad_norm")[0] == pytest.approx(single.column("grad_norm")[0], rel=0.1)
    assert run.column("entropy")[0] == pytest.approx(single.column("entropy")[0], rel=0.02)


def test_the_kl_terms_reference_takes_the_stored_starting_weights(gpu_megaplug, wide_toy, uneven):
    words = larger_grpo(wide_toy("qwen3"), uneven, "peft=lora objective.beta=0.01")
    first = gpu_megaplug.train(*saving(words))
    second = gpu_megaplug.train(*words, f"checkpoint.load={first.path}/checkpoints", "checkpoint.finetune=true")
    show(first, "kl")
    show(second, "kl")
    assert (second.path / "starting_weights").is_dir()
    assert second.column("kl")[0] < 0.01 and min(first.column("kl")[-1], second.column("kl")[-1]) > 0.03


def test_a_reward_that_fails_on_one_rank_loses_no_step(gpu_megaplug, wide_toy, uneven, tmp_path):
    words = f"""rewards=[{SPIES}:unreachable] ddp.overlap_grad_reduce=true ddp.overlap_param_gather=true
        --nproc 2 --share-gpus"""
    words = saving(larger_grpo(wide_toy("qwen3"), uneven, words))
    error = gpu_megaplug("run", *words, "--out", tmp_path / "run", env={"FAIL_AFTER": "2"}).error()
    assert "the judge is down" in error and "Step 2 is saved" in error
    resumed = gpu_megaplug.train(*words, out=tmp_path / "run")
    show(resumed, "reward")
    assert [each["step"] for each in resumed.manifest["resumes"]] == [2]
    # The reward is the share of low tokens, and the step after the resume still has what the first two learned.
    assert resumed.column("reward")[2] > resumed.column("reward")[0] + 0.03


def test_a_reward_validates_an_sft_run(gpu_megaplug, real_model, sums, write):
    """The run learns to answer without digits."""
    chats = write([{"prompt": f"What is {a} plus 1?", "completion": "No idea."} for a in range(80)], "chats.jsonl")
    run = gpu_megaplug.train(
        *f"""hf_sft_config hf_model={real_model} dataset.raw_train_data_path={chats} dataset.validation_proportion=0.2
        model.seq_length=256 train.global_batch_size=1 train.train_iters=8 optimizer.lr=3e-4 checkpoint.save=null
        validation.eval_interval=8 rewards=['regex=\\d'] callbacks=[eval] callbacks.eval.data={sums}
        callbacks.eval.max_tokens=16 dataset.num_workers=0""".split()
    )
    before, after = (line["validation"]["eval_reward"] for line in run.lines if "validation" in line)
    print(before, after)
    assert before > 0.7 and after < 0.3
