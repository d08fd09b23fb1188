"""Bridge's model config for Nemotron-H."""

import copy
from typing import Any

from megatron.bridge import AutoBridge
from transformers import NemotronHConfig

from core_hooks import MegaplugError
from megaplug_nemotron import upstream
from megaplug_nemotron.sizes import SIZES

# Bridge reads none of these from a folder: Core's layers always compute the value given here.
_FIXED = {
    "conv_kernel": 4,
    "use_conv_bias": True,
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "norm_topk_prob": True,
}


def model_config(name: str | None, folder: str | None) -> Any:
    """The size `name`, or whatever Nemotron-H the Hugging Face `folder` holds. No code in the folder is run."""
    upstream.check()
    model: Any
    if folder is None:
        if name is None:
            raise MegaplugError("This model has no size of its own. Add hf_model=FOLDER, or set model=nemotron_3_nano.")
        model = AutoBridge.from_hf_config(hf_config(name)).get_model_config()
    else:
        _check_folder(folder)
        model = AutoBridge.from_hf_pretrained(folder, trust_remote_code=False).get_model_config()
    model.apply_rope_fusion = False  # Bridge turns it on, though the model has no position embedding
    model.gradient_accumulation_fusion = False  # Bridge's default depends on what is installed
    return model


def hf_config(name: str, **changes: Any) -> NemotronHConfig:
    return NemotronHConfig(**copy.deepcopy(SIZES[name].fields) | changes)


def _check_folder(folder: str) -> None:
    stored, _ = NemotronHConfig.get_config_dict(folder)
    if (kind := stored.get("model_type")) != NemotronHConfig.model_type:
        raise MegaplugError(f"{folder} holds a {kind} model, not Nemotron-H. Set model=huggingface.")
    config = NemotronHConfig.from_dict(stored)
    for name, value in _FIXED.items():
        if (found := getattr(config, name)) != value:
            raise MegaplugError(
                f"{folder} has {name}={found}, but Megatron's Nemotron-H always computes {name}={value}. "
                "Use a model that agrees with it."
            )
