"""Write safetensors shards in the layout of the model that training started from."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from core_hooks.api.errors import MegaplugError

type Tensors = Iterable[tuple[str, torch.Tensor]]

_INDEX = "model.safetensors.index.json"


class Source:
    """The tensors of a Hugging Face folder."""

    def __init__(self, folder: Path) -> None:
        index = folder / _INDEX
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        self._folder = folder
        self._left = {name: folder / file for file in sorted(files) for name in _names(folder / file)}
        self.kept: list[str] = []

    def completing(self, trained: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """The trained tensors under this folder's names, then its other ones as they are."""
        for name, tensor in trained:
            if (stored := next((each for each in _nestings(name) if each in self._left), None)) is None:
                raise MegaplugError(f"{self._folder} has no place for the trained {name}. Name another --base.")
            del self._left[stored]
            yield stored, tensor
        self.kept = sorted(self._left)
        for name in self.kept:
            with safe_open(self._left[name], "pt") as file:  # an open file keeps what was read of it in memory
                yield name, file.get_tensor(name).clone()

    def text_model(self) -> str:
        """The name here of what a text-only model calls `model`."""
        stored = (name for name in _nestings("model.")[1:] if any(each.startswith(name) for each in self._left))
        return next(stored, "model.").removesuffix(".")


def _names(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return file.keys()


def _nestings(name: str) -> tuple[str, ...]:
    """transformers nests the text model of a multimodal one in either of two ways."""
    return name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}"


def _alone(tensor: torch.Tensor, addresses: set[int]) -> torch.Tensor:
    """safetensors refuses tensors that share memory. One that shares none is not copied: it may be many GiB."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    if is_whole and tensor.data_ptr() not in addresses:
        addresses.add(tensor.data_ptr())
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def write_shards(tensors: Tensors, folder: Path, limit: float) -> int:
    """Holds one shard in memory at a time. Returns the number of tensors."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    addresses: set[int] = set()
    size = total = 0

    def write() -> None:
        save_file(pending, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()
        addresses.clear()

    for name, tensor in tensors:
        if pending and size + tensor.nbytes > limit:
            write()
            size = 0
        pending[name] = _alone(tensor.detach(), addresses)
        size, total = size + tensor.nbytes, total + tensor.nbytes
        del tensor
        if size >= limit:  # before the next, which may be as large, is made
            write()
            size = 0
    if pending:
        write()
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
    return sum(map(len, shards))
