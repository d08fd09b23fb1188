"""Have Bridge hold only one layer's stacked experts while it loads a Hugging Face folder.

Bridge keeps every stack that it has read until the whole model is loaded. A stack that is dequantised or transposed
is a copy, so each rank would hold nearly the whole model in the CPU's memory: 214 GiB for gpt-oss-120b.
"""

import contextlib
from collections.abc import Mapping
from functools import wraps
from typing import Any

from core_hooks.api.seams import Seam

_CONVERTER = "megatron.bridge.models.conversion.model_bridge:MegatronModelBridge"
_REASON = "freeing a layer's stacked experts once they are loaded"
_LOAD_MODEL = Seam(f"{_CONVERTER}.load_weights_hf_to_megatron", _REASON)
_READ_WEIGHT = Seam(f"{_CONVERTER}._load_hf_weights", _REASON)
_CONVERT_WEIGHT = Seam(f"{_CONVERTER}._convert_loaded_hf_weight", _REASON)
_SORT_KEY = Seam("megatron.bridge.models.conversion.utils:extract_sort_key", _REASON)


class _LayerReader:
    """Bridge loads the weights in the order of their layers, so each stack is still read only once."""

    def __init__(self, converter: Any) -> None:
        self._read = converter._load_hf_weights
        self._convert = converter._convert_loaded_hf_weight
        self._sort_key = _SORT_KEY.get()
        self._layer: int | None = None
        self._stacks: dict[str, Any] = {}

    def postpone(self, hf_param: Any, folder: Mapping[str, Any]) -> Mapping[str, Any]:
        """Bridge keeps what this returns in the place of a weight, and hands it to `read_and_convert`."""
        return folder

    def read_and_convert(self, task: Any, folder: Mapping[str, Any]) -> Any:
        hf_param = task.mapping.hf_param
        if not getattr(task.mapping, "is_grouped_export", False):
            return self._convert(task, self._read(hf_param, folder))
        (layer, _), _ = self._sort_key(task.global_param_name)
        if layer != self._layer:
            self._layer = layer
            self._stacks.clear()
        key = str(hf_param)
        if key not in self._stacks:
            self._stacks[key] = self._read(hf_param, folder)
        return self._convert(task, self._stacks[key])


def holding_one_layers_stacks() -> contextlib.AbstractContextManager[None]:
    original = _LOAD_MODEL.get()

    @wraps(original)
    def load(converter: Any, *args: Any, **kwargs: Any) -> Any:
        reader = _LayerReader(converter)
        with (
            _READ_WEIGHT.replaced(reader.postpone, on=converter),
            _CONVERT_WEIGHT.replaced(reader.read_and_convert, on=converter),
        ):
            return original(converter, *args, **kwargs)

    return _LOAD_MODEL.replaced(load)
