"""Megatron on the stand-ins computes what transformers does."""

import pytest


@pytest.mark.parametrize(
    ("model", "packed"), [("qwen35", True), ("qwen35_moe", True), ("nemotron", True), ("qwen3", True), ("llama", False)]
)
def test_logits_gradients_and_exported_weights_match(job, weights, model, packed):
    (result,) = job("against_transformers:compare", folder=weights(model), packed=packed)
    assert result["logit_error"] < 2e-5
    ours, theirs = result["grad_norms"]
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert result["lost_in_export"] == []


def test_the_comparison_notices_lost_boundaries(job, weights):
    (result,) = job("against_transformers:compare", folder=weights("qwen35"), packed=True, lose_boundaries=True)
    assert result["logit_error"] > 0.1
