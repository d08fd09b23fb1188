"""The model config of any Hugging Face folder that Bridge supports."""

from typing import Any

from megatron.bridge import AutoBridge

from core_hooks.api.errors import MegaplugError


def model_config(folder: str | None) -> Any:
    if folder is None:
        raise MegaplugError("model=huggingface has no architecture of its own. Add hf_model=FOLDER.")
    return AutoBridge.from_hf_pretrained(folder).get_model_config()
