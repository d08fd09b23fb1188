"""With the speedups, `check` is near the peaks measured on an H100."""

import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
JOBS = runpy.run_path(str(BENCHMARKS / "jobs.py"))["JOBS"]
TWO_B = JOBS["2b"].words
DENSE = {TWO_B: 46.7, f"{TWO_B} model.seq_length=16384": 60.4, "qwen35_text_0p8b_sft_thd_1gpu_h100_bf16_config": 25.1}
OF_JOBS = {"9b": 36.8, "35b": 72.2, "nano": 70.2, "35b-ep8": 56.3, "nano-sft": 73.6, "35b-sft": 44.4}
OF_JOBS |= {"nano-pretrain": 68.9, "2b-fp8": 65.7, "9b-fp8": 49.3}
OF_JOBS |= {"35b-fp8": 40.9, "35b-roomy": 60.1, "nano-fp8": 41.5, "nano-roomy": 62.3}
OF_JOBS |= {"qwen3-8b": 45.1, "qwen3-1.7b": 53.2, "gemma3-12b": 49.7, "qwen3-30b": 62.5, "gpt-oss-20b": 55.1}
OF_JOBS |= {"glm-4.7-flash": 62.2, "llama-8b": 64.0, "qwen3-8b-nf4": 62.9}
ON_ONE_CARD = {"27b-nf4": 27.82, "27b-nf4, capped": 19.43, "35b-nf4": 26.57, "122b-nf4": 72.55}
ON_ONE_CARD |= {"9b-262k": 64.14, "4b-131k": 29.31}
WITH_GRAPHS = {"35b-sft": 45.0, "nano-sft": 75.3, "0.8b": 25.7, "2b-fp8": 67.8, "qwen3-30b": 64.4}
"""The allocator had reserved this much."""
RECOMPUTED_30B = """hf_peft_config model=qwen3_30b_a3b train.global_batch_size=1
    model.recompute_granularity=full model.recompute_method=uniform model.recompute_num_layers=1"""
PLUGINS = ("--plugin", BENCHMARKS / "stage.py", "--plugin", BENCHMARKS / "families.py")


def estimate(megaplug, words, hardware):
    """It is for the eager layers, unless `words` name the speedups."""
    recipe, *overrides = words.split()
    checked = megaplug("check", recipe, "speedups=-cuda_graphs", *overrides, *PLUGINS, "--on", hardware, "--json")
    return checked.json()["memory"]


@pytest.mark.parametrize("words", DENSE)
def test_within_a_hundredth(megaplug, words):
    assert estimate(megaplug, words, "h100:1")["total"] == pytest.approx(DENSE[words], rel=0.01)


@pytest.mark.parametrize("name", OF_JOBS)
def test_the_benchmarks_jobs(megaplug, name):
    words = JOBS[name].words
    if "dataset=mock" in words:  # the vocabulary is then the tokenizer's
        words += " tokenizer.tokenizer_type=NullTokenizer tokenizer.vocab_size=49152"
    assert estimate(megaplug, words, f"h100:{JOBS[name].ranks}")["total"] == pytest.approx(OF_JOBS[name], rel=0.01)


@pytest.mark.parametrize("name", ON_ONE_CARD)
def test_four_bit_weights_and_long_rows_are_sized_at_most_a_twentieth_too_large(megaplug, name):
    job, _, side = name.partition(", ")
    words = f"{JOBS[job].words} {JOBS[job].for_capped if side else ''}"
    assert 1 <= estimate(megaplug, words, "h100:1")["total"] / ON_ONE_CARD[name] <= 1.05


@pytest.mark.parametrize("name", WITH_GRAPHS)
def test_the_pool_of_cuda_graphs(megaplug, name):
    memory = estimate(megaplug, f"{JOBS[name].words} speedups=[auto,cuda_graphs]", f"h100:{JOBS[name].ranks}")
    assert memory["total"] == pytest.approx(WITH_GRAPHS[name], rel=0.015)


@pytest.mark.parametrize(("name", "billions"), [("35b", 33.62), ("nano", 30.87)])
def test_fp8_weights_save_a_byte_for_each_weight_outside_the_embeddings(megaplug, name, billions):
    plain, held = (estimate(megaplug, JOBS[each].words, "h100:1") for each in (name, f"{name}-fp8"))
    assert (plain["total"] - held["total"]) * 2**30 / 1e9 == pytest.approx(billions, rel=0.001) and held["total"] < 44


def test_nf4_weights_take_four_bits_and_a_quarter_and_one_layers_experts_in_bf16(megaplug):
    job = f"{JOBS['qwen3-30b'].words} max_tokens_per_gpu=8192"
    plain, held = (estimate(megaplug, f"{job} base_weights={each}", "h100:1") for each in ("none", "nf4"))
    in_a_layer = 2048 * (128 * 3 * 768 + 2 * 4096 + 2 * 512)
    assert (plain["weights"] - held["weights"]) * 2**30 == pytest.approx(48 * in_a_layer * (16 - 4.25) / 8)
    assert 0 < (held["other"] - plain["other"]) * 2**30 <= 2 * 128 * 1536 * 2048


@pytest.mark.parametrize("name", ["122b-nf4", "super-nf4"])
def test_the_largest_models_are_sized_to_fit_one_h100_in_nf4(megaplug, name):
    memory = estimate(megaplug, JOBS[name].words, "h100:1")
    assert memory["parameters"] > 120e9 and memory["total"] < 0.95 * memory["available"]


def test_experts_have_the_gradients_of_one_tile_in_memory(megaplug):
    """Beyond one tile, a further token adds only what the recomputed layer saves of it.

    The model has few heads, so that the peak stays in the experts' backward pass.
    """
    job = f"{RECOMPUTED_30B} model.num_attention_heads=4"
    half, one, two = (
        estimate(megaplug, f"{job} model.seq_length={tokens}", "b300:1")["other"] * 2**30
        for tokens in (16384, 32768, 65536)
    )
    gradients = 2 * 8 * (2048 + 3 * 768)
    assert (one - half) / 16384 - (two - one) / 32768 == pytest.approx(gradients)


def test_a_long_row_peaks_where_cudnn_holds_fp32_gradients_for_each_query_head(megaplug):
    job = f"{RECOMPUTED_30B} model.seq_length=131072"
    grouped, plain = (estimate(megaplug, f"{job} model.num_query_groups={groups}", "b300:1") for groups in (16, 32))
    # Without GQA, keys and values need no accumulator. But there are twice as many, with their norms and gradients.
    accumulators = 2 * 32 * 128 * 4
    more_heads = 3 * 2 * 16 * 128 * 2
    assert (grouped["other"] - plain["other"]) * 2**30 / 131072 == pytest.approx(accumulators - more_heads)


def test_lora_dropout_keeps_a_byte_for_each_input_of_an_adapter(megaplug):
    plain, dropping = (estimate(megaplug, JOBS[name].words, "h100:1") for name in ("qwen3-8b", "qwen3-8b-dropout"))
    layers, tokens, inputs = 36, 2 * 4096, 3 * 4096 + 12288
    assert dropping["activations"] - plain["activations"] == pytest.approx(layers * tokens * inputs / 2**30)


def test_the_delta_rules_states_are_kept_only_on_hopper(megaplug):
    hopper, blackwell = (
        estimate(megaplug, f"{TWO_B} speedups=fused_gdn attention.gdn=flash_qla", card)["activations"]
        for card in ("h100:1", "gb200:1")
    )
    layers, chunks, state = 18, 8192 // 64, 16 * 128 * 128 * 2
    assert hopper - blackwell == pytest.approx(layers * chunks * state / 2**30)
