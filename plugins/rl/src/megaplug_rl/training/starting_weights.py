"""Keep a run's starting weights in its folder, for a KL term whose reference no Hugging Face folder holds."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig

from core_hooks import Config, MegaplugError, Run
from megaplug_rl.training.data import model_folder

_FOLDER = "starting_weights"
_SHARD_BYTES = 2**30


def differ_from_folder(config: Config) -> bool:
    """Say whether a new run loads an adapter or a checkpoint over its Hugging Face model, or grows the embedding."""
    checkpoint = config.checkpoint
    stored = AutoConfig.from_pretrained(model_folder(config), trust_remote_code=False).get_text_config()
    return checkpoint.load not in (None, checkpoint.save) or config.model.vocab_size > stored.vocab_size


def store(run: Run) -> None:
    """Every rank must call this, before the first step."""
    folder = run.folder / _FOLDER
    if run.rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for number, shard in enumerate(_shards(run.hf_weights())):
            save_file(shard, folder / f"{number:05}.safetensors", metadata={"format_version": "1"})
    else:
        for _ in run.hf_weights():
            pass
    torch.distributed.barrier()


def require(run: Run) -> None:
    if not _files(run):
        raise MegaplugError(
            f"The KL term needs the weights that this run began with, and {run.folder / _FOLDER} does not have them. "
            "Restore that folder, or go on with objective.beta=0 --allow-changes."
        )


def read(run: Run) -> Iterator[tuple[str, Tensor]]:
    for file in _files(run):
        yield from load_file(file).items()


def _files(run: Run) -> list[Path]:
    return sorted((run.folder / _FOLDER).glob("*.safetensors"))


def _shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights:
        if size > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A tied head is the embedding's own tensor, and a file cannot hold that twice.
        shard[name] = weight.to("cpu", copy=True).contiguous()
        size += weight.nbytes
    yield shard
