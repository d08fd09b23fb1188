"""A plugin for speed.py: Qwen3.5 at its real widths, with only the layers that one stage of a pipeline has."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from core_hooks import ModelProvider, hookimpl
from megaplug_qwen35 import plugin

STAGE_LAYERS = {"qwen35_35b_a3b": 20, "qwen35_9b": 8}


def build(whole: str, folder: str | None) -> Any:
    from megatron.bridge import AutoBridge

    from megaplug_qwen35.model import text_config

    return AutoBridge.from_hf_config(text_config(whole, num_hidden_layers=STAGE_LAYERS[whole])).get_model_config()


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    for whole in plugin.megaplug_model_providers():
        if whole.name in STAGE_LAYERS:
            yield replace(whole, name=f"{whole.name}_stage", build=partial(build, whole.name))
