"""The model config of any Hugging Face folder that Bridge supports."""

import pkgutil
from typing import Any

from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.model_bridge import ModelConfigNotSupportedError
from transformers import PreTrainedConfig

from core_hooks.api.errors import MegaplugError
from core_hooks.builtin.hf_settings import carry_settings
from core_hooks.upstream.mends import mend_layer_specs
from core_hooks.upstream.mends.conversion import mend_conversion
from core_hooks.upstream.text_only import allow_text_only

_VISION = "megatron.bridge.models.gemma_vl"
_WITH_VISION_TOWER = {
    "gemma3": (f"{_VISION}.gemma3_vl_bridge:Gemma3VLBridge", "Gemma3ForCausalLM"),
    "gemma4": (f"{_VISION}.gemma4_vl_bridge:Gemma4VLBridge", "Gemma4ForCausalLM"),
}
"""Only the text model of these types is trained. Each maps to its bridge class and its text model's architecture."""


def model_config(folder: str | None) -> Any:
    if folder is None:
        raise MegaplugError("model=huggingface has no architecture of its own. Add hf_model=FOLDER.")
    stored, _ = PreTrainedConfig.get_config_dict(folder)
    text_model = _WITH_VISION_TOWER.get(stored.get("model_type")) if "text_config" in stored else None
    if text_model:
        bridge_class, architecture = text_model
        allow_text_only(pkgutil.resolve_name(bridge_class), architecture)
    try:
        bridge = AutoBridge.from_hf_pretrained(folder, text_only=bool(text_model))
    except ValueError as error:
        architectures = stored.get("architectures")
        if architectures and set(architectures).isdisjoint(AutoBridge.list_supported_models()):
            raise MegaplugError(
                f"{folder} holds a {architectures[0]}, which Megatron-Bridge cannot build. "
                "Give a model of a family in docs/models.md, or install a plugin that provides this one."
            ) from error
        raise
    return config_of(bridge)


def config_of(bridge: Any) -> Any:
    """Return the Megatron model config for an `AutoBridge`.

    For some families, such as Gemma 3 and DeepSeek-V3, Bridge has only its older form of config, a model provider.
    """
    # Every run and export that converts weights gets its config here, so this is where the converter is patched.
    mend_conversion()
    mend_layer_specs()
    try:
        model = bridge.get_model_config()
    except ModelConfigNotSupportedError:
        model = bridge.to_megatron_provider(load_weights=False)
    carry_settings(model, hf_config(bridge))
    return model


def hf_config(bridge: Any) -> Any:
    return getattr(bridge.hf_pretrained, "config", bridge.hf_pretrained)
