"""The model config of any Hugging Face folder that Bridge supports."""

from typing import Any

from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.model_bridge import ModelConfigNotSupportedError

from core_hooks.api.errors import MegaplugError


def model_config(folder: str | None) -> Any:
    if folder is None:
        raise MegaplugError("model=huggingface has no architecture of its own. Add hf_model=FOLDER.")
    return config_of(AutoBridge.from_hf_pretrained(folder))


def config_of(bridge: Any) -> Any:
    """For some families, such as Gemma 3 and DeepSeek-V3, Bridge has only the older form, a provider."""
    try:
        return bridge.get_model_config()
    except ModelConfigNotSupportedError:
        return bridge.to_megatron_provider(load_weights=False)
