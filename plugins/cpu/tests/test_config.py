"""What `adapt` changes and refuses, and what a GPU's config keeps without it."""

from types import SimpleNamespace

import pytest

from megaplug_cpu import memory

TP2 = {"model.tensor_model_parallel_size": 2, "model.sequence_parallel": True}


def test_adapt_changes_only_what_needs_it_and_only_once(job, weights):
    settings = {"model.attention_backend": "fused", "model.moe_token_dispatcher_type": "flex"}
    (result,) = job("configs:adapt", folder=weights("qwen35_moe"), settings=settings)
    first, second = result["changes"]
    assert (first["mixed_precision.bf16"], first["mixed_precision.fp32"]) == ("False", "True")
    assert {path: value for path, value in first.items() if not path.startswith("mixed_precision.")} == {
        "dist.distributed_backend": "gloo",
        "model.gradient_accumulation_fusion": "False",
        "model.moe_permute_fusion": "False",
        "optimizer.bf16": "False",
    }
    assert second == {}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mixed_precision": "fp16_mixed"}, ["FP16 with loss scaling; set mixed_precision=bf16_mixed"]),
        ({"mixed_precision": "bf16_with_mxfp8_mixed"}, ["FP8"]),
        ({"mixed_precision": "bf16_with_nvfp4_mixed"}, ["FP4"]),
        ({"mixed_precision": None, "model.fp8": "hybrid"}, ["model.fp8 asks for FP8"]),
        (
            {"ddp.use_megatron_fsdp": True, "model.qk_clip": True, "optimizer.optimizer": "muon"},
            ["set ddp.use_megatron_fsdp=false", "set model.qk_clip=false", "set optimizer.optimizer=adam"],
        ),
    ],
)
def test_refusals_name_every_remedy_and_change_nothing(job, weights, settings, expected):
    (result,) = job("configs:adapt", folder=weights("qwen35_moe"), settings=settings)
    assert [text for text in expected if text not in result["refusal"]] == []
    assert result["changes"] == [{}, {}]


def test_a_model_too_large_for_the_machine_is_refused(megaplug):
    error = megaplug("show", "qwen35_text_35b_a3b_peft_thd_1gpu_h100_bf16_config", "platform=cpu").error()
    assert "about 34.7B parameters" in error and "GiB. Run it on a GPU" in error


@pytest.mark.parametrize(("gib", "peft", "fits"), [(16, None, False), (16, "LoRA", True), (64, None, True)])
def test_only_trained_weights_need_gradients_and_moments(monkeypatch, gib, peft, fits):
    monkeypatch.setattr(memory, "cpu_memory_bytes", lambda: gib * 2**30)
    model = SimpleNamespace(seq_length=2048, vocab_size=248320)
    config = SimpleNamespace(model=model, peft=peft, train=SimpleNamespace(micro_batch_size=1))
    assert (memory.too_large(config, 1_900_000_000) is None) == fits


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model.apply_rope_fusion": True,
            "model.moe_grouped_gemm": True,
            "model.moe_permute_fusion": True,
            "model.moe_router_fusion": True,
            "model.cross_entropy_fusion_impl": "te",
            "model.cuda_graph_impl": "transformer_engine",
            "model.use_te_rng_tracker": True,
            "optimizer.use_precision_aware_optimizer": True,
        },
        {
            **TP2,
            "comm_overlap.tp_comm_overlap": True,
            "model.tp_comm_overlap": True,
            "model.expert_model_parallel_size": 4,
            "model.moe_token_dispatcher_type": "flex",
            "model.moe_flex_dispatcher_backend": "hybridep",
        },
    ],
)
def test_a_gpus_config_resolves_unchanged_without_adapt(job, weights, settings):
    assert job("configs:resolve_for_gpus", folder=weights("qwen35_moe"), settings=settings) == [[]]
