"""Write safetensors shards in the layout of the model that training started from."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from core_hooks.api.errors import MegaplugError
from core_hooks.weights.folder import WeightFolder
from core_hooks.weights.headers import INDEX_FILE

type Tensors = Iterable[tuple[str, torch.Tensor]]

HEAD = "lm_head.weight"


class SourceWeights:
    """This reads the tensors of the Hugging Face folder that the run started from."""

    def __init__(self, weights: WeightFolder) -> None:
        self.weights = weights
        self._headers = weights.headers
        self.copied: list[str] = []
        """`fill_in` lists here the tensors that it copied because the run did not train them."""

        elements: Counter[str] = Counter()
        for header in self._headers.values():
            elements[header.dtype] += math.prod(header.shape)
        self.dtype = max(elements, key=elements.__getitem__)
        """Most of the weights have this type. It is named as in a safetensors header, such as "BF16"."""

    def fill_in(self, trained: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the trained tensors under this folder's names, and then the folder's other tensors as they are."""
        untrained = set(self._headers)
        for name, tensor in trained:
            stored = self._stored_name(name)
            if stored is None and name == HEAD:  # A tied head is not stored, until an adapter unties it.
                is_nested = self._text_model_prefix() == "language_model.model."
                stored = f"language_model.{HEAD}" if is_nested else HEAD
            if stored is None:
                raise MegaplugError(f"{self.weights.path} has no place for the trained {name}. Name another --base.")
            untrained.discard(stored)
            yield stored, tensor
        self.copied = sorted(untrained)
        for name in self.copied:
            yield name, self.weights.read(name).clone()  # A view would keep all that was read of its file in memory.

    def keeps_in_fp32(self, name: str) -> bool:
        """Say whether this is one of the few tensors that a model of lower precision stores in FP32."""
        stored = self._stored_name(name)
        return stored is not None and self._headers[stored].dtype == "F32" and self.dtype != "F32"

    def _text_model_prefix(self) -> str:
        """Return the prefix that stands in this folder for the `model.` of a text-only model."""
        for prefix in _nested_names("model."):
            if any(name.startswith(prefix) for name in self._headers):
                return prefix
        return "model."

    def _stored_name(self, name: str) -> str | None:
        return next((candidate for candidate in (name, *_nested_names(name)) if candidate in self._headers), None)


def _nested_names(name: str) -> tuple[str, str]:
    """Return the two names that transformers may give a text model's tensor inside a multimodal model."""
    return name.replace("model.", "model.language_model.", 1), f"language_model.{name}"


def _unshared(tensor: torch.Tensor, addresses: set[int]) -> torch.Tensor:
    """Copy a tensor that shares its memory, which safetensors refuses. Others are not copied: they may be many GiB.

    `addresses` collects the data pointers of the tensors in the current shard.
    """
    fills_storage = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    if fills_storage and tensor.data_ptr() not in addresses:
        addresses.add(tensor.data_ptr())
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def write_shards(tensors: Tensors, folder: Path, max_shard_bytes: float) -> int:
    """Write the tensors, and return their number. A thread writes each shard while the next one is collected."""
    shards: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    addresses: set[int] = set()
    pending_bytes = 0
    total_bytes = 0
    writing: Future[None] | None = None

    def wait_for_writer() -> None:
        if writing:
            writing.result()

    def flush() -> None:
        nonlocal pending, pending_bytes, writing
        wait_for_writer()
        shards.append(list(pending))
        # A shard's final name holds the number of shards, which is not known yet.
        writing = writer.submit(_save_and_free, pending, folder / f"{len(shards) - 1}.part")
        pending = {}
        addresses.clear()
        pending_bytes = 0

    with ThreadPoolExecutor(1) as writer:
        for name, tensor in tensors:
            if pending and pending_bytes + tensor.nbytes > max_shard_bytes:
                flush()
            pending[name] = _unshared(tensor.detach(), addresses)
            pending_bytes += tensor.nbytes
            total_bytes += tensor.nbytes
            del tensor
            # Free a full shard before the next tensor loads, since both may be much larger than a shard should be.
            if pending_bytes >= max_shard_bytes:
                flush()
                wait_for_writer()
        if pending:
            flush()
        wait_for_writer()
    _name_shards(shards, folder, total_bytes)
    return sum(map(len, shards))


def _save_and_free(shard: dict[str, torch.Tensor], file: Path) -> None:
    save_file(shard, file, metadata={"format": "pt"})
    shard.clear()


def _name_shards(shards: list[list[str]], folder: Path, total_bytes: int) -> None:
    """Give the shards the names that transformers expects, and write an index if there are several."""
    weight_map = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        weight_map.update(dict.fromkeys(names, file))
    if len(shards) > 1:
        content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(content, indent=2))
