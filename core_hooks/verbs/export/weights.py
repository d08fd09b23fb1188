"""Write safetensors shards in the layout of the model that training started from."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from core_hooks.api.errors import MegaplugError

type Tensors = Iterable[tuple[str, torch.Tensor]]

_SHARD_BYTES = 4 * 2**30
_INDEX = "model.safetensors.index.json"


class Source:
    """The tensors of a Hugging Face folder."""

    def __init__(self, folder: Path) -> None:
        index = folder / _INDEX
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        opened = [safe_open(folder / file, "pt") for file in sorted(files)]
        self._folder = folder
        self._left = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - it is no dict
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
            yield name, self._left[name].get_tensor(name)

    def text_model(self) -> str:
        """The name here of what a text-only model calls `model`."""
        stored = (name for name in _nestings("model.")[1:] if any(each.startswith(name) for each in self._left))
        return next(stored, "model.").removesuffix(".")


def _nestings(name: str) -> tuple[str, ...]:
    """transformers nests the text model of a multimodal one in either of two ways."""
    return name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}"


def write_shards(tensors: Tensors, folder: Path, limit: int = _SHARD_BYTES) -> int:
    """Holds one shard in memory at a time. Returns the number of tensors."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    size = total = 0

    def write() -> None:
        save_file(pending, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and size + tensor.nbytes > limit:
            write()
            size = 0
        pending[name] = tensor.detach().clone(memory_format=torch.contiguous_format)  # views may share memory
        size, total = size + tensor.nbytes, total + tensor.nbytes
    write()
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files):
        (folder / f"{number}.part").rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
    return sum(map(len, shards))
