"""A script may call the model in ways that no run does. The fused branches then do what Megatron's would."""

from pathlib import Path

import pytest
from fast_layouts import HERE

pytestmark = pytest.mark.slow
WORDS = """dataset=mock model.calculate_per_token_loss=false model.seq_length=32 train.global_batch_size=1
    train.train_iters=1 validation.eval_iters=0 checkpoint.save=null speedups=[fused_attention,fused_experts]"""


def test_disabled_adapters_and_a_kv_cache(interpreting_megaplug, tmp_path):
    toys = HERE.parents[2] / "tests/support/toy_families.py"
    base = interpreting_megaplug.call(toys, "write", name="qwen3_moe", folder=tmp_path / "base")
    (gaps,) = interpreting_megaplug.call(Path(__file__), "script", on_ranks=1, base=base, out=tmp_path / "run")
    assert gaps["adapted"] > 0.1 and gaps["enabled again"] == 0
    assert gaps["disabled"] < 1e-5
    assert gaps["cached layers"] == 2 and gaps["prefilled"] < 1e-4


def script(base, out):
    """Return the largest differences between logits that should agree, and between two that should not."""
    from core_hooks.script import load_recipe

    words = [f"hf_model={base}", *WORDS.split()]
    config, step = load_recipe("hf_peft_config", words, out=out, plugins=[HERE / "fast_interpreter.py"])
    import torch
    from megatron.bridge.training.finetune import finetune
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.utils import unwrap_model

    gaps = {}

    @torch.no_grad()
    def measure(model):
        tokens, positions = torch.arange(5, 21)[None], torch.arange(16)[None]
        unadapted = model(tokens, positions, None)
        for name, parameter in model.named_parameters():
            if "linear_out" in name:
                parameter.normal_(0, 0.1)
        adapted = model(tokens, positions, None)
        with config.peft.disable_adapter(model):
            disabled = model(tokens, positions, None)
        cache = StaticInferenceContext(1, 16)
        # The CPU platform can fill a KV cache, but not decode from it.
        prefilled = model(tokens, positions, None, inference_context=cache, runtime_gather_output=True)
        gaps["cached layers"] = len(cache.key_value_memory_dict)
        differences = {
            "adapted": adapted - unadapted,
            "disabled": disabled - unadapted,
            "enabled again": model(tokens, positions, None) - adapted,
            "prefilled": prefilled[0, -1] - adapted[0, -1],
        }
        gaps.update({name: float(each.abs().max()) for name, each in differences.items()})

    def measuring_step(state, batches, model, *rest, **options):
        measure(unwrap_model(model).eval())
        model.train()
        return step(state, batches, model, *rest, **options)

    finetune(config, measuring_step)
    return gaps
