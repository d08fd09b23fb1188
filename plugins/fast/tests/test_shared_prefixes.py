"""`shared_prefixes` gives the losses and gradients of the whole row."""

from itertools import pairwise

import numpy as np
import pytest
from fast_layouts import FULL_RECOMPUTE, HERE, MERGED, Layout, errors, probed_steps, write_inputs

from megaplug_fast.prefixes import representatives

ROW = 256
SHARING = "[auto,shared_prefixes]"
CASES = {
    "Qwen3": ("full", Layout("toy_qwen3", 1, 4, MERGED)),
    "Qwen3.5 under TP, recomputed": ("lora", Layout("dense", 2, 4, f"-tp 2 {MERGED} {FULL_RECOMPUTE}")),
    "Gemma 3's windows and two RoPEs": ("full", Layout("toy_gemma3_text", 1, 4, MERGED)),
}
"""A step has two passes. The first shows whether every branch is fused, so only the second shares."""


@pytest.mark.parametrize("seed", range(5))
def test_a_representative_has_the_same_prefix_and_each_prefix_has_about_one(seed):
    generator = np.random.default_rng(seed)
    boundaries = np.append(0, generator.integers(1, 12, 300).cumsum())
    tokens = generator.choice([-1, 1, 256], boundaries[-1])
    prefixes = [tuple(tokens[start : at + 1]) for start, end in pairwise(boundaries) for at in range(start, end)]
    chosen = representatives(tokens, boundaries)
    assert [prefixes[index] for index in chosen] == prefixes
    assert (chosen[chosen] == chosen).all()
    assert len(set(chosen)) == -(-len(set(prefixes)) // 128) * 128 < len(tokens)


def errors_against(steps, wanted):
    return {name: error / size for name, (error, size, _) in errors(steps[0], wanted[0]).items()}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_in_fp32_it_equals_the_baseline(interpreting_megaplug, tmp_path, case):
    write_inputs(tmp_path, ROW, alike=True)
    run = (1, interpreting_megaplug, tmp_path, ROW, *CASES[case])
    stock, _ = probed_steps(*run, "probe")
    shared, manifest = probed_steps(*run, SHARING, "--plugin", HERE / "fast_interpreter.py")
    assert manifest["kernels"]["speedup.shared_prefixes"]
    assert not {name: error for name, error in errors_against(shared, stock).items() if not error <= 2e-5}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_in_bf16_it_differs_from_the_whole_row_only_by_rounding(gpu_megaplug, tmp_path, case):
    write_inputs(tmp_path, 2 * ROW, alike=True)
    run = (1, gpu_megaplug, tmp_path, 2 * ROW, *CASES[case])
    whole, _ = probed_steps(*run, "[auto,-fused_products,-cuda_graphs]", "--share-gpus")
    shared, manifest = probed_steps(*run, "[auto,shared_prefixes,-fused_products]", "--share-gpus")
    found = errors_against(shared, whole)
    print(case, "losses", found["losses"], "worst", max(found.values()))
    assert manifest["kernels"]["speedup.shared_prefixes"]
    assert not {name: error for name, error in found.items() if not error <= 0.03}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model=qwen35_35b_a3b_slice", "it needs a dense model"),
        ("-cp 2 --nproc 2", "model.context_parallel_size=2"),
        ("model.attention_dropout=0.1", "model.attention_dropout"),
    ],
)
def test_it_refuses_what_would_make_the_copies_differ(megaplug, words, cause):
    recipe = "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config"
    assert cause in megaplug("show", recipe, f"speedups={SHARING}", *words.split()).error()
