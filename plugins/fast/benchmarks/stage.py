"""A plugin for speed.py: half the layers of Qwen3.5-35B-A3B, as one stage of its pipeline has."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from core_hooks import ModelProvider, hookimpl
from megaplug_qwen35 import plugin

WHOLE = "qwen35_35b_a3b"


def build(folder: str | None) -> Any:
    from megatron.bridge import AutoBridge

    from megaplug_qwen35.model import text_config

    return AutoBridge.from_hf_config(text_config(WHOLE, num_hidden_layers=20)).get_model_config()


@hookimpl
def megaplug_model_providers() -> Iterator[ModelProvider]:
    whole = next(each for each in plugin.megaplug_model_providers() if each.name == WHOLE)
    yield replace(whole, name=f"{WHOLE}_stage", build=build)
