"""Build Bridge's Nemotron recipes before and after the plugin's. Runs where Bridge is imported."""

import pkgutil
from unittest import mock

from megatron.bridge import AutoBridge

from core_hooks.config.recipe import run_recipe
from core_hooks.request.request import Request
from core_hooks.upstream.tree import snapshot
from megaplug_nemotron import model as provider
from megaplug_nemotron import plugin

NANO = "nemotron_3_nano"
BRIDGE_RECIPES = {
    "nano_gb200": "recipes.nemotronh.gb200.nemotron_3_nano:nemotron_3_nano_pretrain_8gpu_gb200_bf16_config",
    "nano_peft": "recipes.nemotronh.nemotron_3_nano:nemotron_3_nano_peft_config",
    "lightning_pretrain": "recipes.nemotronh.nemotron_3_nano:nemotron_3_5_lightning_pretrain_config",
    "lightning_sft": "recipes.nemotronh.nemotron_3_nano:nemotron_3_5_lightning_sft_config",
    "b200_benchmark": "perf_recipes.nemotronh.b200.nemotronh:nemotron_3_nano_pretrain_8gpu_b200_bf16_config",
}


def bridge_recipes_around_ours():
    def bridges():
        with mock.patch.object(AutoBridge, "from_hf_pretrained", offline):
            builders = {name: pkgutil.resolve_name(f"megatron.bridge.{each}") for name, each in BRIDGE_RECIPES.items()}
            return {name: snapshot(build()) for name, build in builders.items()}

    def offline(name, **options):
        return AutoBridge.from_hf_config(provider.hf_config(NANO))

    before = bridges()
    nano = next(each for each in plugin.megaplug_model_providers() if each.name == NANO)
    for recipe in plugin.megaplug_recipes():
        config = run_recipe(Request([recipe.name, *recipe.aliases][-1], ()), nano, None)
        for backend in plugin.megaplug_attention_backends():
            backend.configure(config)
    return {"before": before, "after": bridges()}
