"""Hugging Face toys for the tests of `base_weights`, and FP8 rounding done by looking at every number of E4M3."""

import re
import runpy
import shutil
from pathlib import Path

import torch
import transformers

from megaplug_fast.kernels.fp8 import Fp8
from megaplug_fast.ops.storage import fake_quantize
from megaplug_nemotron.model import hf_config
from megaplug_qwen35.model import text_config
from megaplug_qwen35.sizes import SAMPLE

POSITIVE = [m / 8 * 2.0**-6 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)][:-1]
IN_A_LAYER = re.compile(r"layers.*_proj(?!.bias)")


def nearest(weight):
    """With the least power of two that brings the largest weight below 448. A tie goes to the even number."""
    scale = next(2.0**e for e in range(-120, 120) if weight.abs().max() / 2.0**e < 448)
    numbers = torch.tensor(POSITIVE) * scale
    distances = (weight.double().abs()[..., None] - numbers).abs()
    distances[..., 1::2] *= 1 + 1e-12
    return numbers[distances.argmin(-1)] * weight.sign()


def save(size, folder, rounded, change=0, for_bf16=False):
    """No weight of a layer is tiny, so that each rounds alike under the scale of any matrix that it is joined into.

    `rounded` names a format, or is None. With `for_bf16`, loading in BF16 moves no weight to another level of that
    format. Each token then takes all experts, so that rounding cannot change its route.
    """
    torch.manual_seed(0)
    if size.startswith("toy_"):
        toy_config = runpy.run_path(Path(__file__).parents[3] / "tests/support/toy_families.py")["text_config"]
        config = toy_config(size.removeprefix("toy_"))
    elif "qwen" in size:
        config = text_config(size, num_hidden_layers=2, full_attention_interval=2, mtp_num_hidden_layers=0)
    elif size == "super":
        config = hf_config("nemotron_3_nano_tiny", hybrid_override_pattern="ME*", moe_latent_size=96)
    else:
        config = hf_config(size, hybrid_override_pattern="ME*E")
    if for_bf16 and hasattr(config, "num_experts_per_tok"):
        config.num_experts_per_tok = getattr(config, "num_local_experts", None) or config.num_experts
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.state_dict().items():
        if IN_A_LAYER.search(name):
            values = torch.randn_like(weight) * 0.1
            values += values.sign() * (0.001 + change)
            if for_bf16:
                values = values.bfloat16().float()
            if rounded == "nf4" and "latent_proj" not in name:
                # gpt-oss stores an expert's matrix as [in, out].
                swap = torch.Tensor.mT.__get__ if size == "toy_gpt_oss" and weight.dim() == 3 else torch.clone
                values = swap(fake_quantize("nf4", swap(values)))
            weight.copy_(nearest(values) if rounded == "fp8" else values)
    shutil.copytree(SAMPLE / "tokenizer", folder)
    model.save_pretrained(folder)


def rounding_errors():
    """For matrices that are plain, tiny, huge, empty, and with zero rows and outliers: how far from the nearest."""
    torch.manual_seed(0)
    plain = torch.randn(64, 48)
    spiked = plain.clone()
    spiked[1], spiked[2, 3] = 0, 1000 * plain.abs().median()
    errors = []
    for weight in (plain, plain * 1e-20, plain * 1e20, plain * 0, spiked):
        values, scale = Fp8.quantize(weight)
        wide = values.float() * scale
        assert torch.equal(wide.bfloat16().float(), wide)
        errors.append(float((wide - nearest(weight)).abs().max()))
    return errors


def largest_changes(before, after):
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (before, after))
    return {name: float((first[name] - second[name]).abs().max()) for name in first if IN_A_LAYER.search(name)}
