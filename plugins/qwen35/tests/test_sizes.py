"""The large sizes, whose ratios of heads and of experts the toys do not have."""

from pathlib import Path

SIZES = ["qwen35_27b", "qwen35_122b_a10b", "qwen35_397b_a17b", "qwen36_27b", "qwen36_35b_a3b"]


def test_a_narrow_copy_of_each_gives_transformers_logits(megaplug):
    errors = megaplug.call(Path(__file__).with_name("qwen_sizes.py"), "logit_errors", sizes=SIZES)
    assert [size for size in SIZES if errors[size] < 1e-4] == SIZES, errors
