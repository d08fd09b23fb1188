"""Keep a run's starting weights in its folder, for a KL term whose reference no Hugging Face folder holds."""

import shutil
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoConfig

from core_hooks import Config, MegaplugError, Run
from core_hooks.inference import store_weights, stored_weights
from megaplug_rl.training.data import model_folder

_FOLDER = "starting_weights"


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
        store_weights(run.hf_weights(), str(folder))
    else:
        # Each tensor is gathered as it is read, so the other ranks must read them too.
        for _ in run.hf_weights():
            pass
    torch.distributed.barrier()


def require(run: Run) -> None:
    if not any((run.folder / _FOLDER).glob("*.safetensors")):
        raise MegaplugError(
            f"The KL term needs the weights that this run began with, and {run.folder / _FOLDER} does not have them. "
            "Restore that folder, or go on with objective.beta=0 --allow-changes."
        )


def read(run: Run) -> Iterator[tuple[str, Tensor]]:
    return stored_weights(str(run.folder / _FOLDER))
