"""Bridge's model config for Qwen3.5's text model."""

import copy
from typing import Any

from megatron.bridge import AutoBridge
from transformers import AutoConfig, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

from core_hooks import MegaplugError
from megaplug_qwen35 import upstream
from megaplug_qwen35.sizes import SIZES


def model_config(name: str, folder: str | None) -> Any:
    """The size `name`, or whatever Qwen3.5 the Hugging Face `folder` holds."""
    upstream.check()
    if folder is None:
        return AutoBridge.from_hf_config(text_config(name)).get_model_config()
    config = AutoConfig.from_pretrained(folder)
    if not config.model_type.startswith("qwen3_5"):
        raise MegaplugError(f"{folder} holds a {config.model_type} model, not Qwen3.5. Add model=huggingface.")
    nested = hasattr(config, "text_config")
    if nested:
        upstream.allow_text_only(text_part)
    return AutoBridge.from_hf_pretrained(folder, text_only=nested).get_model_config()


def text_config(name: str) -> Any:
    fields = copy.deepcopy(SIZES[name].fields)
    return _name_architecture((Qwen3_5MoeTextConfig if "num_experts" in fields else Qwen3_5TextConfig)(**fields))


def text_part(released: Any) -> Any:
    """The text model's config, out of a released one that also has a vision tower."""
    text = copy.deepcopy(released.text_config)
    text.tie_word_embeddings = released.tie_word_embeddings  # only the outer flag counts
    return _name_architecture(text)


def _name_architecture(text: Any) -> Any:
    text.architectures = ["Qwen3_5MoeForCausalLM" if isinstance(text, Qwen3_5MoeTextConfig) else "Qwen3_5ForCausalLM"]
    return text
