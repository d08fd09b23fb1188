"""Have Bridge read Hugging Face folders through `WeightFolder`.

Bridge itself dequantises only some FP8 releases, and mistakes the quantised values of the others for weights.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_hooks.api.seams import Seam
from core_hooks.upstream.stacked_experts import holding_one_layers_stacks
from core_hooks.weights.folder import WeightFolder

if TYPE_CHECKING:
    import torch

_SOURCE = "megatron.bridge.models.hf_pretrained.state:SafeTensorsStateSource"
_FILES_BY_KEY = Seam(f"{_SOURCE}.key_to_filename_map", "hiding a quantised release's scales from Bridge")
_LOAD_TENSORS = Seam(f"{_SOURCE}.load_tensors", "dequantising and pinning the weights that Bridge loads")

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
def reading_hf_weights(
    open_folder: Callable[[Path], WeightFolder], dtype: "torch.dtype | None" = None
) -> Iterator[None]:
    """Read local folders through `open_folder`. Bridge still reads a model that it fetches from the hub itself.

    `dtype` is that of the model into which the weights go.
    """
    original_files_by_key = _FILES_BY_KEY.get().fget
    original_load_tensors = _LOAD_TENSORS.get()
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
        return {key: _widened(folder.read(prefix + key), dtype) for key in keys_to_load}

    with (
        _FILES_BY_KEY.replaced(property(files_by_key)),
        _LOAD_TENSORS.replaced(load_tensors),
        holding_one_layers_stacks(),
    ):
        yield


def _widened(tensor: "torch.Tensor", dtype: "torch.dtype | None") -> "torch.Tensor":
    """Bridge subtracts 1 from some norms' weights in the type that they come in, which would round a small weight."""
    is_narrower = dtype is not None and tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
    return tensor.to(dtype) if is_narrower and tensor.ndim == 1 else tensor
