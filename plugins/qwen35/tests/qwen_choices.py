"""Choose components for a real config on a made-up machine. Runs where Bridge is imported."""

from packaging.version import Version

from core_hooks import Hardware, Machine
from core_hooks.config.components import choose_platform
from core_hooks.config.draft import build_draft
from core_hooks.plan import Plan


def choose(hardware, versions, overrides, recipe="qwen35_text_2b_sft_thd_1gpu_h100_bf16_config"):
    """Packages not in `versions` are new; those given as None are missing."""

    def version(name):
        found = versions.get(name, "9999")
        return found and Version(found)

    machine = Machine(Hardware.parse(hardware), version)
    plan = Plan.create(recipe, overrides)
    draft = build_draft(plan, machine, choose_platform(plan, machine), download=False)
    return "\n".join(draft.problems) or draft.components


def parameters(size):
    """Of the text model without MTP, as transformers builds it."""
    import torch
    import transformers

    from megaplug_qwen35.model import text_config

    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(text_config(size)).num_parameters()
