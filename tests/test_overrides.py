"""Every override holds in the final config, or is refused with the setting that wins."""

import re
from pathlib import Path

import pytest

from core_hooks import MegaplugError
from core_hooks.request.overrides import read_overrides

TINY = "qwen35_tiny_sft_thd_config"
DENSE, MOE = "qwen35_text_9b_pretrain_config", "qwen35_text_35b_a3b_pretrain_config"
FAULTY = ("--plugin", Path(__file__).parent / "support/faulty_recipes.py")


def read(config, key):
    for name in key.split("."):
        config = config[name]
    return config


def test_values_of_every_type_hold(megaplug):
    cases = {
        "train.train_iters=2e3": 2000,
        "optimizer.lr=1": 1.0,
        "model.recompute_granularity=selective": "selective",
        "model.recompute_modules=[core_attn,mlp]": ["core_attn", "mlp"],
        "model.activation_func=gelu": "gelu",
        "optimizer.main_params_dtype=fp32": "float32",
        "model.mtp_num_layers=null": None,
        "+train.manual_gc=false": False,
        "logger.wandb_exp_name='a b, $(c)'": "a b, $(c)",
        "env_vars.NCCL_DEBUG=INFO": "INFO",
        "env_vars.A=1.10": "1.10",
        "env_vars.B=true": "true",
        "env_vars.C=8": 8,
        "checkpoint.save=2024_01": "2024_01",
        "logger.wandb_entity=1e3": "1e3",
        "logger.wandb_project=TRUE": "TRUE",
        "logger.wandb_save_dir='\\${HOME}'": "${HOME}",
        "logger.memory_keys.version=1.10": "1.10",
        "logger.modules_to_filter=[007, nan,false]": ["007", "nan", "false"],
        "checkpoint.save_interval=1_000": 1000,
        "train.exit_interval=int(7.0)": 7,
        "tokenizer.hf_tokenizer_kwargs={legacy:false,model_max_length:1e3}": {"legacy": False, "model_max_length": 1e3},
    }
    config = megaplug.show(DENSE, *cases)["config"]
    assert {word: read(config, word.lstrip("+").partition("=")[0]) for word in cases} == cases


def test_the_command_line_wins_over_the_file_and_says_so(megaplug, tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        "train: {train_iters: 7, global_batch_size: 2}\noptimizer.lr: 2e-3\nmodel.seq_length: 128\n"
        "attention: {gdn: reference}\ndataset:\n  packed_train_data_blend: [[a, b], [3, 1]]\n"
    )
    shown = megaplug.show(TINY, "train.train_iters=9", "--config", file)
    config = shown["config"]
    assert (config["train"]["train_iters"], config["train"]["global_batch_size"]) == (9, 2)
    assert (config["optimizer"]["lr"], config["dataset"]["seq_length"]) == (2e-3, 128)
    assert config["dataset"]["packed_train_data_blend"] == [["a", "b"], [3, 1]]
    assert config["dataset"]["raw_train_data_blend"] is None
    assert shown["components"]["attention.gdn"]["reason"] == "named by the user"
    assert shown["notices"] == [f"train.train_iters=9 replaces train.train_iters: 7 (in {file})."]


def test_a_file_can_choose_a_component_and_set_its_fields_and_text_keeps_its_text(megaplug, tmp_path):
    file = tmp_path / "run.yaml"
    retyped = (Path(__file__).parent / "config_files/retyped.yaml").read_text()
    file.write_text(f"dataset: mock\ndataset.random_seed: 005\ntrain.manual_gc: off\n{retyped}")
    shown = megaplug.show(DENSE, "--config", file)
    config = shown["config"]
    assert (shown["components"]["dataset"]["name"], config["dataset"]["random_seed"]) == ("mock", 5)
    assert config["train"]["manual_gc"] is False
    assert [config["env_vars"][name] for name in ("NCCL_X", "V", "N")] == ["off", "1.10", "007"]
    assert config["logger"]["wandb_exp_name"] == "007"


@pytest.mark.parametrize("word", ["checkpoint.save=${HOME}/a", "hf_model='${MODEL}'", "a=[x,${b.c}]", "a={b:${c}}"])
def test_interpolation_is_refused(word):
    with pytest.raises(MegaplugError, match="which nothing would fill in"):
        read_overrides([word])


@pytest.mark.parametrize("key", ["peft.r", "peft.rank"])
def test_a_guessed_name_for_the_lora_rank_is_pointed_to_peft_dim(megaplug, key):
    assert "Did you mean peft.dim?" in megaplug("show", TINY, "peft=lora", f"{key}=8").error()


def test_every_mistyped_override_is_reported_at_once(megaplug, tmp_path):
    cases = {
        "train.train_iter=3": "Did you mean train.train_iters?",
        "model.hiden_size=3": "Did you mean model.hidden_size?",
        "learning_rate=3": "learning_rate is not a field. Did you mean optimizer.lr?",
        "train.lr=3": "Did you mean optimizer.lr?",
        "optimiser.min_lr=3": "Did you mean optimizer.min_lr?",
        "dispacher=alltoall": "Did you mean dispatcher?",
        "train.global_batch_size=2.5": "the field takes a whole number",
        "train.manual_gc=maybe": "the field takes true or false",
        "model.recompute_granularity=ful": "Did you mean full?",
        "optimizer.lr=1,2": "is a sweep",
        f"optimizer.min_lr={'9' * 400}": "the field takes a number",
        f"rng.seed={'[' * 2000}{']' * 2000}": "nested too deeply",
        "env_vars.A=[1]": "env_vars.A=[1] is wrong: the field takes",
        "env_vars.B.c=1": "env_vars.B.c=1 is wrong: the field takes",
        "peft.dim=4": "this recipe has no peft",
        "mixed_precision=bf16_mixd": "Did you mean bf16_mixed?",
    }
    (tmp_path / "run.yaml").write_text("rng: {sed: 1}")
    error = megaplug("show", TINY, *cases, "--config", tmp_path / "run.yaml").error()
    assert error.startswith(f"error: {len(cases) + 1} problems:")
    assert [text for text in [*cases.values(), "Did you mean rng.seed?"] if text not in error] == []


LOST = [
    (DENSE, "ddp.grad_reduce_in_fp32=true", "mixed_precision.grad_reduce_in_fp32 sets it to False"),
    (DENSE, "model.bf16=false", "mixed_precision.bf16 sets it to True"),
    (DENSE, "optimizer.weight_decay=0.2", "scheduler.start_weight_decay and scheduler.end_weight_decay"),
    (DENSE, "model.vocab_size=32000", "tokenizer.use_tokenizer_vocab_size"),
    (DENSE, "model.sequence_parallel=true", "model.tensor_model_parallel_size=1"),
    (DENSE, "scheduler.lr_warmup_steps=5", "scheduler.lr_warmup_iters"),
    (DENSE, "ddp.use_distributed_optimizer=false", "optimizer.use_distributed_optimizer=True"),
    (DENSE, "model.attention_backend=flash", "attention.softmax=te_auto"),
    (MOE, "model.moe_token_dispatcher_type=alltoall", "dispatcher=hybridep"),
    (MOE, "model.moe_hybridep_num_sms=8", "model.moe_flex_dispatcher_num_sms wins"),
    (TINY, "model.apply_rope_fusion=true", "platform=cpu"),
    ("nemotron_3_nano_sft_config", "ddp.overlap_grad_reduce=false", "comm_overlap.overlap_grad_reduce"),
]


def test_an_override_that_would_be_lost_names_the_cause(megaplug):
    cases = [case[:2] for case in LOST]
    errors = megaplug.call(Path(__file__).parent / "support/many_checks.py", "refusals", cases=cases)
    for (_, word, cause), error in zip(LOST, errors, strict=True):
        assert re.match(f"{re.escape(word)} would not hold: .*{re.escape(cause)}", str(error)), (word, error)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dispatcher=alltoall", "would have no effect: this model has no such layers"),
        ("attention.gdn=flashqla", "Did you mean flash_qla?"),
        ("attention.gdn=fla", "named by the user, cannot run: it needs an NVIDIA GPU; use attention.gdn=reference"),
        ("train.train_iters", "is not an override. Write key=value"),
    ],
)
def test_a_wrong_choice_of_component(megaplug, words, message):
    assert message in megaplug("show", TINY, words).error()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stray_train", "Recipe stray_train sets train.train_iter, but .* Did you mean train.train_iters"),
        ("stray_model", "Recipe stray_model sets model.hiden_size, but .* Did you mean model.hidden_size"),
        ("stray_section", "Recipe stray_section sets optimiser, but .* Did you mean optimizer"),
        ("stray_profile", "sets ddp.overlap_grad_reduction, but .* Did you mean ddp.overlap_grad_reduce"),
        ("declared dispatcher=stray", "dispatcher=stray sets train.pigeons, but"),
        ("denied", "optimizer.lr goes from 0.005 to 0.1, which no profile may do"),
        ("no_adapter", 'Recipe no_adapter has task="peft" but no adapter, and would train every weight'),
        ("undeclared", "train.global_batch_size goes from 4 to 8, which changes convergence"),
    ],
)
def test_a_third_partys_mistake_fails_when_the_recipe_is_built(megaplug, words, message):
    error = megaplug("show", *words.split(), *FAULTY).error()
    assert re.search(message, error), error


def test_diff_keeps_the_classes_apart_and_gives_the_declared_reason(megaplug):
    found = megaplug("diff", TINY, "declared", "model=qwen35_tiny_moe", *FAULTY, "--json").json()
    wanted = {"field": "train.global_batch_size", "a": 4, "b": 8, "reason": "it fills the card"}
    assert wanted in found["convergence"] and found["execution"] == []

    text = megaplug("diff", *(f"nemotron_3_nano_sft_8gpu_{gpu}_bf16_config" for gpu in ("h100", "gb200"))).stdout
    convergence, execution = text.split("execution:")
    assert convergence.endswith("convergence:\n  no differences\n\n")
    assert re.search(r"model.tensor_model_parallel_size +4 -> 1\n.*dispatcher +deepep -> alltoall", execution, re.S)


def test_a_rate_below_its_floor_names_the_floor(megaplug):
    assert "optimizer.lr=0.0001 is below optimizer.min_lr=0.0005" in megaplug("show", TINY, "optimizer.lr=1e-4").error()


def test_a_bare_assertion_upstream_shows_its_values():
    from core_hooks.upstream import explain

    class Schedule:
        low, high = 3, 2

        def check(self):
            if not self.low <= self.high: raise AssertionError  # noqa: E701  # fmt: skip

    with pytest.raises(AssertionError) as caught:
        Schedule().check()
    assert explain(caught.value).endswith("fails with low=3, high=2. Change one of those.")
