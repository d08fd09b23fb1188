"""The size of vLLM's cache on a GPU. These need neither vLLM nor a GPU."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from core_hooks import MegaplugError, Workload
from megaplug_qwen35.sizes import SIZES
from megaplug_rl.engines.memory import VLLM_SLEEPING_GIB, vllm_weights_and_activations_gib
from megaplug_rl.engines.vllm.cache import gpu_cache

REFERENCES = Path(__file__).with_name("rl_references.py")
GIB = 2**30
STEP = Workload(prompts=64, answers_per_prompt=8, prompt_tokens=200, answer_tokens=496, room_gib=math.inf)
QWEN3_1P7B = transformers.Qwen3Config(
    hidden_size=2048,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    intermediate_size=6144,
    tie_word_embeddings=True,
)
BESIDE_THE_CACHE = 1.72e9 * 2 / GIB + 1.16 + 1.56
"""The 1.7B's weights, logits and prefill take this many GiB."""


@pytest.fixture
def cache_of(tmp_path, monkeypatch):
    monkeypatch.delenv("MEGAPLUG_VLLM_CACHE_GIB", raising=False)

    def size(workload, config=QWEN3_1P7B, free=78, total=80):
        config.save_pretrained(tmp_path)
        return gpu_cache(str(tmp_path), workload, 2, free=free * GIB, total=total * GIB)

    return size


def test_it_grows_until_it_holds_each_prompt_once_and_every_answer(cache_of):
    tokens = 64 * 200 + 512 * 512
    assert cache_of(STEP).size == tokens * 28 * 2 * 8 * 128 * 2
    assert cache_of(replace(STEP, prompts=6400)) == cache_of(STEP)


@pytest.mark.parametrize("change", [{"prompts": 1}, {"room_gib": 0}])
def test_it_is_never_smaller_than_the_estimate_counts(cache_of, change):
    assert cache_of(replace(STEP, **change)).size == 16 * GIB


def test_it_keeps_within_the_runs_room_and_within_what_is_free(cache_of):
    assert cache_of(replace(STEP, room_gib=25)).size / GIB == pytest.approx(25 - BESIDE_THE_CACHE, abs=0.01)
    assert cache_of(STEP, free=30).size / GIB == pytest.approx(30 - 3 - 2 - BESIDE_THE_CACHE, abs=0.01)


def test_a_hybrid_model_decodes_as_many_answers_as_it_has_states_for(cache_of):
    """vLLM gives each of the 9B's 32 layers a page of 528 tokens of 4 KiB for each answer."""
    config = transformers.Qwen3_5TextConfig(**SIZES["qwen35_9b"].fields)
    step = replace(STEP, answer_tokens=256)
    assert cache_of(replace(step, room_gib=0), config).max_sequences == 256
    grown = cache_of(step, config)
    assert grown.max_sequences == 512 and 1 < grown.size / (512 * 32 * 528 * 4096) < 1.1


def test_the_user_can_set_its_size(cache_of, monkeypatch):
    monkeypatch.setenv("MEGAPLUG_VLLM_CACHE_GIB", "1.5")
    assert cache_of(STEP).size == 1.5 * GIB


@pytest.mark.parametrize("text", ["0", "-1", "8GB", "nan", "inf"])
def test_a_size_that_is_no_number_of_gib_is_refused(cache_of, monkeypatch, text):
    monkeypatch.setenv("MEGAPLUG_VLLM_CACHE_GIB", text)
    with pytest.raises(MegaplugError, match=f"MEGAPLUG_VLLM_CACHE_GIB is '{text}'. Set it to a number of GiB"):
        cache_of(STEP)


@pytest.mark.parametrize(("on", "usable"), [("h100:1", 79.2 - 4), ("h100:8", 79.2 - 8)])
def test_a_runs_room_leaves_out_its_training_state_and_each_sleeping_engine(megaplug, on, usable):
    words = ["model=qwen35_9b", "model.seq_length=1024", "objective=grpo", "objective.beta=0.1", "rewards=[math]"]
    room, memory = megaplug.call(REFERENCES, "engine_room", words=words, on=on)
    state = memory["weights"] + memory["gradients"] + memory["optimizer"]
    assert room == pytest.approx(usable - state - 2 * 2, abs=0.05)
    assert megaplug.call(REFERENCES, "engine_room", words=words, on=on, share_gpus=True)[0] == 0


@pytest.mark.parametrize(
    ("parameters", "vocabulary", "hidden_size", "cache", "measured"),
    [(1.72e9, 151936, 2048, 16.6, 23.0), (8.95e9, 248320, 4096, 34.7, 58.1)],
)
def test_the_estimate_covers_what_an_h100_showed(parameters, vocabulary, hidden_size, cache, measured):
    """These are the peaks of the engine's process in the speed benchmark, for the 1.7B and the 9B."""
    estimate = (
        VLLM_SLEEPING_GIB + vllm_weights_and_activations_gib(2 * parameters, vocabulary, hidden_size, 79.2) + cache
    )
    assert measured <= estimate < 1.1 * measured


def test_the_9bs_lora_has_room_for_all_answers_of_the_benchmark(megaplug, cache_of):
    """Its trainer held 18.7 GiB when the engine started. By vLLM's page size, these answers need 33 GiB."""
    words = ["model=qwen35_9b", "model.seq_length=1024", "objective=grpo", "rewards=[math]"]
    room, _ = megaplug.call(REFERENCES, "engine_room", words=words, on="h100:1")
    config = transformers.Qwen3_5TextConfig(**SIZES["qwen35_9b"].fields)
    cache = cache_of(replace(STEP, answer_tokens=256, room_gib=room), config, free=79.2 - 18.7, total=79.2)
    assert 33.1 < cache.size / GIB < 34
