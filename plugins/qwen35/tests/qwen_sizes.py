"""The measurements behind test_sizes.py. Runs where Bridge is imported."""

import tempfile

import torch
from qwen_models import core_model, packed_inputs, transformers_model
from qwen_packing import distance, draw

from megaplug_qwen35.sizes import SIZES

NARROW = {"vocab_size": 384, "eos_token_id": None, "hidden_size": 32, "head_dim": 16}
NARROW |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_hidden_layers": 2, "full_attention_interval": 2}


def narrowed(size):
    """One layer of each kind. The counts of heads, and of experts that a token takes, are the real model's."""
    fields = SIZES[size].fields
    if "num_experts" not in fields:
        return NARROW | {"intermediate_size": 16}
    widths = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    return NARROW | widths | {"num_experts": fields["num_experts"] // 16}


def logit_errors(sizes):
    errors, samples = {}, draw([5, 70], 1)
    for size in sizes:
        theirs = transformers_model(size, **narrowed(size))
        with tempfile.TemporaryDirectory() as folder:
            theirs.save_pretrained(folder)
            ours = core_model(size, folder)
        with torch.no_grad():
            expected = torch.cat([theirs(sample[None], use_cache=False).logits[0] for sample in samples])
            errors[size] = distance(ours(**packed_inputs(samples))[0], expected)
    return errors
