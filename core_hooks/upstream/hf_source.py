"""Have Bridge read Hugging Face folders through `WeightFolder`.

Bridge itself dequantises only some FP8 releases, and mistakes the quantised values of the others for weights.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from core_hooks.api.seams import Seam
from core_hooks.upstream.stacked_experts import holding_one_layers_stacks
from core_hooks.weights.folder import WeightFolder

_SOURCE = "megatron.bridge.models.hf_pretrained.state:SafeTensorsStateSource"
_FILES_BY_KEY = Seam(f"{_SOURCE}.key_to_filename_map", "hiding a quantised release's scales from Bridge")
_LOAD_TENSORS = Seam(f"{_SOURCE}.load_tensors", "dequantising and pinning the weights that Bridge loads")
_SHIFT_NORM = Seam(
    "megatron.bridge.models.conversion.param_mapping:RMSNorm2ZeroCenteredRMSNormMapping.hf_to_megatron",
    "subtracting 1 from a norm's weight in the model's precision",
)

# Bridge raises a plain ValueError for both of these faults, so only its text tells them from any other.
_MISSING_TENSOR = re.compile(r"missing mapped parameter.*? -> (\S+)", re.DOTALL)
_WRONG_SHAPE = re.compile(r"^Shape mismatch.*HF mapping: (.*)", re.DOTALL)


def hf_tensor_fault(error: BaseException) -> str | None:
    """If Bridge raised this about a tensor of a Hugging Face folder, return what the folder has or lacks."""
    if missing := _MISSING_TENSOR.search(str(error)):
        return f"has no {missing[1]}"
    if misshapen := _WRONG_SHAPE.search(str(error)):
        return f"has {misshapen[1].strip()} in another shape"
    return None


@contextlib.contextmanager
def reading_hf_weights(open_folder: Callable[[Path], WeightFolder]) -> Iterator[None]:
    """Read local folders through `open_folder`. Bridge still reads a model that it fetches from the hub itself."""
    original_files_by_key = _FILES_BY_KEY.get().fget
    original_load_tensors = _LOAD_TENSORS.get()
    original_shift_norm = _SHIFT_NORM.get()
    open_once = cache(open_folder)

    def folder_of(source: Any) -> WeightFolder | None:
        path = Path(source.model_name_or_path)
        return open_once(path.resolve()) if path.is_dir() else None

    @cache
    def files_under(folder: WeightFolder, prefix: str) -> dict[str, str]:
        headers = folder.headers.items()
        return {name.removeprefix(prefix): header.file.name for name, header in headers if name.startswith(prefix)}

    def files_by_key(source: Any) -> dict[str, str]:
        folder = folder_of(source)
        return files_under(folder, source.key_prefix or "") if folder else original_files_by_key(source)

    def load_tensors(source: Any, keys_to_load: list[str]) -> dict[str, Any]:
        folder = folder_of(source)
        if folder is None:
            return original_load_tensors(source, keys_to_load)
        prefix = source.key_prefix or ""
        return {key: folder.read(prefix + key) for key in keys_to_load}

    def shift_norm(mapping: Any, weight: Any, module: Any) -> Any:
        """Bridge subtracts 1 in the folder's type. For an FP32 model, BF16 would round a small weight needlessly."""
        dtype = max(weight.dtype, next(module.parameters()).dtype, key=lambda each: each.itemsize)
        return original_shift_norm(mapping, weight.to(dtype), module)

    with (
        _FILES_BY_KEY.replaced(property(files_by_key)),
        _LOAD_TENSORS.replaced(load_tensors),
        _SHIFT_NORM.replaced(shift_norm),
        holding_one_layers_stacks(),
    ):
        yield
