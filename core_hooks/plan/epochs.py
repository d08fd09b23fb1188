"""Turn `train.num_epochs` into steps."""

import contextlib

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Config

_ANY_LENGTH = 10**6
"""Bridge resolves no config without a length, so this stands in while the data cannot be counted."""


def count_steps(config: Config, epochs: float, *, has_data: bool) -> int | None:
    """Set the steps, dropping a last partial batch. Return the samples of an epoch, if they can be counted."""
    train = config.train
    train.train_iters = _ANY_LENGTH
    if has_data and (train.global_batch_size or 0) >= 1:
        with contextlib.suppress(MegaplugError):  # preparing the data reports what is wrong with the files
            size = config.dataset.epoch_size(config)
            train.train_iters = max(1, int(epochs * size // train.global_batch_size))
            return size
    return None


def forget_steps(config: Config, epochs: float) -> None:
    """Take the stand-in out again, with all that Bridge derived from it."""
    schedule = config.scheduler
    config.train.train_iters, config.train.num_epochs = None, epochs
    if schedule.lr_warmup_fraction and (schedule.lr_decay_iters or 0) >= _ANY_LENGTH:
        schedule.lr_warmup_steps = None
    for name in ("lr_decay_iters", "lr_decay_steps", "wd_incr_steps", "lr_wsd_decay_iters", "wsd_decay_steps"):
        if (getattr(schedule, name, None) or 0) >= _ANY_LENGTH:
            setattr(schedule, name, None)
