"""The generator `vllm`. Most of these tests need `megaplug setup --vllm`, which CI does not run."""

import json
import shlex
import time
from pathlib import Path

import psutil
import pytest

from core_hooks import Hardware, Machine
from core_hooks.testing import Conformance
from megaplug_rl.engines.vllm.environment import ENVIRONMENT, unavailable

SPIES = Path(__file__).with_name("rl_spies.py")
TOYS = Path(__file__).with_name("rl_toys.py")
ON_CPU = Path(__file__).with_name("rl_vllm.py")

needs_vllm = pytest.mark.skipif(not ENVIRONMENT.python(), reason="needs `megaplug setup --vllm`")


def grpo(model, data):
    return f"""hf_sft_config hf_model={model} objective=grpo rewards=[{SPIES}:arbitrary] train.train_iters=3
        dataset.raw_train_data_path={data} dataset.prompts_per_step=4 dataset.answers_per_prompt=2 optimizer.lr=0.02
        dataset.max_answer_tokens=6 model.seq_length=256 train.global_batch_size=2 checkpoint.save=null
        --plugin {SPIES} --plugin {ON_CPU}""".split()


def test_setup_installs_the_pins_into_an_environment_of_their_own(megaplug):
    create, install = map(shlex.split, megaplug("setup", "--vllm", "--force", "--dry-run").stdout.splitlines())
    assert create[-1] == str(ENVIRONMENT.folder) and install[install.index("--python") + 1].startswith(create[-1])
    assert "vllm==0.26.0" in Path(install[-1]).read_text().split()
    assert "unrecognized arguments: --vllm" in megaplug("setup", "--vllm", "--dry-run", "--disable", "rl").stderr


def test_vllm_is_offered_on_a_gpu_once_the_present_pins_are_installed(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    monkeypatch.delenv(ENVIRONMENT.variable, raising=False)
    gpu, cpu = (Machine(Hardware.parse(name), lambda package: None) for name in ("h100", "cpu"))
    ENVIRONMENT.folder.mkdir(parents=True)
    ENVIRONMENT.installed_requirements.write_text("vllm==0.25.0\n")
    assert "megaplug setup --vllm" in unavailable(gpu)
    ENVIRONMENT.installed_requirements.write_bytes(ENVIRONMENT.requirements.read_bytes())
    assert unavailable(gpu) is None and "needs an NVIDIA GPU" in unavailable(cpu)


def test_an_interpreter_without_vllm_is_named_with_its_error(megaplug, toy):
    with pytest.raises(Exception, match=r"(?s)ended with status 1.*No module named 'vllm'"):
        megaplug.call(ON_CPU, "start_without_vllm", folder=toy())


@needs_vllm
@pytest.mark.slow
def test_vllm_samples_scores_and_takes_weights_as_transformers_does():
    with Conformance() as conformance:
        conformance.check_generator("vllm_on_cpu", plugins=[ON_CPU])


@needs_vllm
@pytest.mark.slow
def test_each_ranks_engine_follows_the_trainer_listens_on_loopback_and_dies_with_it(megaplug, write, tmp_path):
    """The vocabulary has grown, so the engine is built from another config than the base has."""
    megaplug.call(TOYS, "save_with_new_tokens", folder=tmp_path / "model")
    data = write([{"prompt": f"<calc>{a} plus {a}"} for a in range(10)])
    words = "generator=vllm_on_cpu peft=lora -tp 2 --nproc 2 callbacks=[listeners,kill] callbacks.kill.step=3"
    out = tmp_path / "run"
    assert "SIGKILL" in megaplug("run", *grpo(tmp_path / "model", data), *words.split(), "--out", out).stderr
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert len(lines) >= 2 and all(line["sampler_gap"] < 1e-5 < line["grad_norm"] for line in lines)
    time.sleep(1)
    for rank in range(2):
        pid, addresses = json.loads((out / f"engine-{rank}.json").read_text())
        assert set(addresses) == {"127.0.0.1"}
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@needs_vllm
@pytest.mark.slow
def test_a_teacher_in_vllm_gives_the_divergence_that_one_in_transformers_gives(megaplug, toy, sums):
    """Near a temperature of 0, the two engines sample the same answers."""
    words = f"""objective=distill objective.teacher={toy(seed=1)} objective.temperature=0.001 objective.max_gap=1
        train.train_iters=1""".split()
    ours, theirs = (
        megaplug.train(*grpo(toy(), sums), *words, f"generator={name}").column("loss")
        for name in ("vllm_on_cpu", "transformers")
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


@needs_vllm
@pytest.mark.slow
def test_the_kl_terms_reference_takes_the_stored_starting_weights(megaplug, toy, sums):
    words = (*grpo(toy(), sums), "peft=lora")
    first = megaplug.train(*[word for word in words if word != "checkpoint.save=null"])
    start = (f"checkpoint.load={first.path}/checkpoints", "checkpoint.finetune=true")
    kl = megaplug.train(*words, *start, "objective.beta=0.1", "generator=vllm_on_cpu").column("kl")
    assert kl[0] < 1e-8 and kl[-1] > 1e-4


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen35", "nemotron", "vision_tower"])
def test_a_hybrid_models_weights_arrive_as_vllms_own_loader_reads_them(megaplug, toy, sums, tmp_path, family):
    model = tmp_path / "model" if family == "vision_tower" else toy(family)
    if family == "vision_tower":
        megaplug.call(TOYS, "save_with_vision_tower", folder=model)
    run = megaplug.train(*grpo(model, sums), "train.train_iters=1", "callbacks=[compare]", env={"BASE": str(model)})
    assert (run.path / "handed.pt").is_file()
