"""Each recipe's resolved values."""

import functools
from pathlib import Path

import pytest

from megaplug_qwen35.recipes.workloads import SAMPLE

SIXTEEN = "qwen35_text_35b_a3b_sft_thd_16gpu_bf16_config"
DENSE, MOE = (f"qwen35_text_{size}_pretrain_8gpu_gb200_bf16_config" for size in ("9b", "35b_a3b"))
LORA = [f"qwen35_text_{size}gpu_h100_bf16_config" for size in ("4b_peft_thd_1", "9b_peft_thd_1", "35b_a3b_peft_thd_8")]
SFT = [f"qwen35_text_{size}_sft_thd_1gpu_h100_bf16_config" for size in ("0p8b", "2b")]
GSM8K = Path(__file__).parents[3] / "../shared/data/gsm8k/train.jsonl.gz"

# lr, minimum, warm-up, steps, weight decay, global batch, micro-batch, length, tokenizer
WORKLOADS = {
    SIXTEEN: (2e-5, 2e-6, 10, None, 0.1, 64, 1, 2048, "35B-A3B"),
    DENSE: (3e-4, 3e-5, 500, 300_000, 0.033, 128, 2, 4096, "9B-Base"),
    MOE: (3e-4, 3e-5, 500, 300_000, 0.033, 512, 1, 4096, "35B-A3B-Base"),
}
# TP, PP, CP, EP, ETP
LAYOUTS = {SIXTEEN: [2, 2, 2, 8, 1], DENSE: [1, 1, 1, 1, 1], MOE: [1, 1, 1, 8, 1], LORA[2]: [1, 1, 1, 8, 1]}


@pytest.fixture(scope="module")
def shown(megaplug):
    return functools.cache(megaplug.show)


def holds(section, **expected):
    assert {name: section[name] for name in expected} == expected


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(shown, name):
    config = shown(name)["config"]
    lr, min_lr, warmup, steps, decay, batch, micro, length, tokenizer = WORKLOADS[name]
    holds(config["optimizer"], optimizer="adam", adam_beta1=0.9, adam_beta2=0.95, adam_eps=1e-8, clip_grad=1.0)
    holds(config["optimizer"], lr=lr, min_lr=min_lr)
    holds(config["scheduler"], lr_decay_style="cosine", lr_warmup_iters=warmup)
    holds(config["scheduler"], start_weight_decay=decay, end_weight_decay=decay)
    holds(config["train"], train_iters=steps, global_batch_size=batch, micro_batch_size=micro)
    holds(config["model"], seq_length=length, init_method_std=0.02, bf16=True, fp8=None, hidden_dropout=0)
    assert (config["rng"]["seed"], config["tokenizer"]["tokenizer_model"]) == (1234, f"Qwen/Qwen3.5-{tokenizer}")


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(shown, name):
    model = shown(name)["config"]["model"]
    kinds = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
    assert [model[f"{kind}_parallel_size"] for kind in kinds] == LAYOUTS[name]
    assert model["sequence_parallel"] == (name == SIXTEEN)


@pytest.mark.parametrize("name", [SIXTEEN, MOE, LORA[2]])
def test_routing(shown, name):
    model = shown(name)["config"]["model"]
    holds(model, moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=0.001, moe_router_dtype="fp32")
    holds(model, num_moe_experts=256, moe_router_topk=8, moe_router_force_load_balancing=False)


@pytest.mark.parametrize(
    ("name", "graphs"), [(DENSE, ["attn", "mlp"]), (MOE, ["attn", "moe_router", "moe_preprocess"])]
)
def test_gb200_execution(shown, name, graphs):
    model = shown(name)["config"]["model"]
    assert (shown(name)["hardware"], shown(name)["components"]["dataset"]["name"]) == ("gb200:8", "indexed")
    holds(model, cuda_graph_impl="transformer_engine", cuda_graph_modules=graphs)
    holds(model, cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="native")
    holds(model, mtp_num_layers=1, mtp_loss_scaling_factor=0.1)


def test_the_9b_reduces_in_bf16_without_nan_checks(shown):
    config = shown(DENSE)["config"]
    holds(config["ddp"], grad_reduce_in_fp32=False, check_for_nan_in_grad=False)
    holds(config["rerun_state_machine"], check_for_nan_in_loss=False)


def test_the_35b_pretrains_on_hybridep_with_32_sms(shown):
    model = shown(MOE)["config"]["model"]
    holds(model, moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="hybridep")
    holds(model, moe_flex_dispatcher_num_sms=32, moe_hybridep_num_sms=None)


def test_sixteen_gpus_count_conversations_and_fill_a_token_budget(shown):
    config = shown(SIXTEEN)["config"]
    holds(config["model"], attention_backend="flash", recompute_granularity=None, max_seqlen_per_dp_cp_rank=2048)
    holds(config["dataset"], enable_global_batch_packing=True, enable_offline_packing=False)
    assert (config["train"]["num_epochs"], shown(SIXTEEN)["hardware"]) == (1, "h20:16")
    holds(shown(SIXTEEN, "max_tokens_per_gpu=4096")["config"]["model"], max_seqlen_per_dp_cp_rank=4096)


@pytest.mark.parametrize("name", [SIXTEEN, *SFT, *LORA])
def test_fine_tuning_has_a_loss_per_token_and_no_mtp(shown, name):
    config = shown(name)["config"]
    holds(config["model"], calculate_per_token_loss=True, mtp_num_layers=None)
    assert config["dataset"]["enable_offline_packing"] == (name != SIXTEEN)
    if name in LORA:
        targets = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj", "out_proj"]
        holds(config["peft"], dim=32, alpha=32, dropout=0, target_modules=targets)


def test_one_override_trains_mtp(shown):
    assert shown(SIXTEEN, "model.mtp_num_layers=1")["config"]["model"]["hybrid_layer_pattern"].endswith("/*E")


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("qwen35_text_9b_pretrain_config", DENSE),
        ("qwen35_text_35b_a3b_pretrain_config", MOE),
        ("qwen35_35b_a3b_pretrain_config", MOE),
    ],
)
def test_aliases(shown, alias, name):
    holds(shown(alias), recipe=name, plugin="qwen35", tier="library")


def test_the_9b_resolves_for_the_long_run_on_64_gpus(megaplug):
    words = ["train.train_iters=48000", "train.global_batch_size=512", "tokenizer.tokenizer_type=NullTokenizer"]
    report = megaplug("check", DENSE, *words, "tokenizer.vocab_size=32000", "--on", "gb200:64", "--json").json()
    assert (report["hardware"], report["memory"]["vocabulary"]) == ("gb200:64", 32000)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
def test_gsm8k_makes_116_steps(shown):
    data = (f"dataset.raw_train_data_path={GSM8K.resolve()}", f"tokenizer.tokenizer_model={SAMPLE / 'tokenizer'}")
    config = shown(SIXTEEN, *data)["config"]
    assert config["train"]["train_iters"] == config["scheduler"]["lr_decay_iters"] == 116


@pytest.mark.parametrize(
    ("size", "billions"),
    [("0p8b", 0.752), ("2b", 1.882), ("4b", 4.206), ("9b", 8.954), ("35b_a3b", 34.661)],
)
def test_each_size_has_the_parameters_of_its_name(megaplug, size, billions):
    assert megaplug.call(
        Path(__file__).with_name("qwen_models.py"), "parameters", size=f"qwen35_{size}"
    ) / 1e9 == pytest.approx(billions, abs=0.001)
