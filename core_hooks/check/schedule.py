"""What a run's length and its schedules demand of each other."""

from collections.abc import Iterator

from core_hooks.api.types import Config

_EPOCH_TOLERANCE = 0.05
"""The share of the epochs that a dropped last batch may take without a warning."""


def schedule_problems(config: Config) -> Iterator[str]:
    """Core finds these out when it builds the scheduler, or at the first step. Every field is within its range."""
    train, rates, schedule = config.train, config.optimizer, config.scheduler
    if rates.min_lr > rates.lr:
        yield f"optimizer.lr={rates.lr} is below optimizer.min_lr={rates.min_lr}. Lower that too."
    if schedule.lr_warmup_init > rates.lr:
        yield f"optimizer.lr={rates.lr} is below scheduler.lr_warmup_init={schedule.lr_warmup_init}. Lower that too."
    start, end = schedule.start_weight_decay, schedule.end_weight_decay
    decays = f"scheduler.start_weight_decay ({start}) and scheduler.end_weight_decay ({end})"
    if start > end:
        yield f"{decays} would make it fall, which Core refuses. Set both."
    elif start != end and schedule.weight_decay_incr_style == "constant":
        yield f"{decays} differ. Set both, or scheduler.weight_decay_incr_style=linear."
    if 0 < (train.train_samples or 0) < train.global_batch_size:
        yield (
            f"train.train_samples ({train.train_samples}) is less than train.global_batch_size "
            f"({train.global_batch_size}), and so makes no step. Raise it, or lower the batch."
        )


def rate_warnings(config: Config) -> Iterator[str]:
    """For a resolved config whose length is known. Bridge says these at most in its log."""
    schedule, batch = config.scheduler, config.train.global_batch_size
    asked: float = schedule.lr_warmup_samples or schedule.lr_warmup_iters * batch
    asked = asked or (schedule.lr_warmup_fraction or 0) * (schedule.lr_decay_steps or 0)
    if schedule.lr_decay_steps and asked >= schedule.lr_decay_steps:
        yield (
            f"The warm-up of {asked / batch:g} steps is cut to the schedule's {schedule.lr_decay_steps / batch:g}, "
            "so the learning rate never decays. Shorten it, as with scheduler.lr_warmup_fraction=0.1."
        )
    if schedule.lr_decay_style == "WSD" and (final := schedule.wsd_decay_steps or 0) > (schedule.lr_decay_steps or 0):
        yield (
            f"The final decay of {final / batch:g} steps is longer than the schedule, so the rate "
            "never reaches optimizer.lr. Lower scheduler.lr_wsd_decay_iters."
        )
    if config.optimizer.lr == 0 and not config.validation.skip_train:
        yield "optimizer.lr is 0, so nothing is learned."


def too_few_samples(epochs: float, size: int, batch: int) -> str | None:
    """`size` is the samples of one epoch."""
    if (samples := int(epochs * size)) >= batch:
        return None
    smaller = f"Set train.global_batch_size to {samples} or less, " if samples else "Raise it, "
    return (
        f"train.num_epochs={epochs:g} is {epochs * size:g} samples (a packed row is one), and a single step of "
        f"train.global_batch_size={batch} would train {batch / size:.3g} epochs. "
        f"{smaller}add data, or give the length as train.train_iters."
    )


def epoch_warnings(epochs: float, size: int, batch: int) -> Iterator[str]:
    trained = epochs * size // batch * batch / size
    if 0 < trained < epochs * (1 - _EPOCH_TOLERANCE):
        yield (
            f"train.num_epochs={epochs:g} trains {trained:.3g} epochs of {size} samples, since the last partial batch "
            f"is dropped. Lower train.global_batch_size from {batch} to come closer."
        )
