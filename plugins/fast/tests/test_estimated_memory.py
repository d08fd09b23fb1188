"""With the speedups, `check` is near the peaks measured on an H100."""

import pytest

TWO_B = "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config"
MEASURED = {
    TWO_B: 46.7,
    f"{TWO_B} model.seq_length=16384": 60.4,
    f"{TWO_B} model=qwen35_35b_a3b_slice": 45.9,
    "qwen35_text_0p8b_sft_thd_1gpu_h100_bf16_config": 25.1,
}


@pytest.mark.parametrize("words", MEASURED)
def test_within_a_hundredth(megaplug, words):
    checked = megaplug("check", *words.split(), "--on", "h100:1", "--json").json()
    assert checked["memory"]["total"] == pytest.approx(MEASURED[words], rel=0.01)
