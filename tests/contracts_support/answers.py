"""Runs where Bridge is imported: problems and estimates, with no model built."""

import torch
import transformers
from sample_configs import hf_config, make, resolved

from core_hooks.check import estimate_memory, layout_problems


def problems(cases):
    return [layout_problems(make(model, settings), world) for model, world, settings in cases]


def estimates(cases):
    results = []
    for model, world, settings in cases:
        components = settings.pop("components", {})
        results.append(estimate_memory(resolved(make(model, settings), world), world, components))
    return results


def transformers_counts(names):
    with torch.device("meta"):
        return {name: transformers.AutoModelForCausalLM.from_config(hf_config(name)).num_parameters() for name in names}
