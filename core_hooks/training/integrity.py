"""All ranks together verify the checkpoints that a run loads, and record the checksums of those that it saves."""

from collections.abc import Iterator
from pathlib import Path

import torch

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Config
from core_hooks.runs import checksums
from core_hooks.runs.checkpoints import checkpoint_in
from core_hooks.runs.resume import GO_BACK
from core_hooks.training.collectives import gather

_OTHER_BASE = "Give checkpoint.pretrained_checkpoint={folder}"


def record_checksums(folder: Path) -> None:
    rank = torch.distributed.get_rank()
    shares = gather(checksums.compute(folder, rank, torch.distributed.get_world_size()))
    if rank == 0:
        checksums.write(folder, {name: checksum for share in shares for name, checksum in share.items()})


def verify_start(config: Config) -> None:
    for folder, remedy in _loaded(config):
        checksums.require_intact(folder, remedy, _find_damage)


def missing_base(config: Config) -> MegaplugError | None:
    """Why Bridge could not load the starting weights, if their folder is gone."""
    pretrained = checkpoint_in(config.checkpoint.pretrained_checkpoint)
    try:
        if pretrained and not pretrained.is_dir():
            checksums.require_intact(pretrained, _OTHER_BASE)
    except MegaplugError as error:
        return error
    return None


def _loaded(config: Config) -> Iterator[tuple[Path, str]]:
    """The checkpoints that Bridge is about to read, each with the way to choose another."""
    checkpoint = config.checkpoint
    if resumed := checkpoint_in(checkpoint.load, checkpoint.ckpt_step):
        yield resumed, GO_BACK if checkpoint.load == checkpoint.save else "Give checkpoint.load={folder}"
    pretrained = checkpoint_in(checkpoint.pretrained_checkpoint)
    # A missing folder cannot pass for weights, and a benchmark on random weights never asks Bridge to read it.
    if (config.peft or not resumed) and pretrained and pretrained.is_dir():
        yield pretrained, _OTHER_BASE


def _find_damage(folder: Path) -> str | None:
    mine = checksums.find_damage(folder, torch.distributed.get_rank(), torch.distributed.get_world_size())
    return next(filter(None, gather(mine)), None)
