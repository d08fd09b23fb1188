"""Check that a run's length, its data and its schedules agree with each other."""

import math
from collections.abc import Iterator

from core_hooks.api.layout import Parallel, world_size
from core_hooks.api.types import Config

_EPOCH_TOLERANCE = 0.05
"""Dropping the last partial batch may cost this share of the epochs without a warning."""


def schedule_problems(config: Config) -> Iterator[str]:
    """Report what Core would find only as it builds the scheduler or takes a step. The fields must be in range."""
    train = config.train
    optimizer = config.optimizer
    scheduler = config.scheduler
    if optimizer.min_lr > optimizer.lr:
        yield f"optimizer.lr={optimizer.lr} is below optimizer.min_lr={optimizer.min_lr}. Lower that too."
    if scheduler.lr_warmup_init > optimizer.lr:
        yield (
            f"optimizer.lr={optimizer.lr} is below scheduler.lr_warmup_init={scheduler.lr_warmup_init}. Lower that too."
        )
    start = scheduler.start_weight_decay
    end = scheduler.end_weight_decay
    decays = f"scheduler.start_weight_decay ({start}) and scheduler.end_weight_decay ({end})"
    if start > end:
        yield f"{decays} would make it fall, which Core refuses. Set both."
    elif start != end and scheduler.weight_decay_incr_style == "constant":
        yield f"{decays} differ. Set both, or scheduler.weight_decay_incr_style=linear."
    if 0 < (train.train_samples or 0) < train.global_batch_size:
        yield (
            f"train.train_samples ({train.train_samples}) is less than train.global_batch_size "
            f"({train.global_batch_size}), and so makes no step. Raise it, or lower the batch."
        )


def learning_rate_warnings(config: Config) -> Iterator[str]:
    """Check a resolved config whose length is known. Bridge mentions these cases in its log at most."""
    scheduler = config.scheduler
    batch_size = config.train.global_batch_size
    # Despite their names, the resolved fields `lr_decay_steps` and `wsd_decay_steps` count samples.
    decay_samples = scheduler.lr_decay_steps or 0
    warmup_samples = (
        scheduler.lr_warmup_samples
        or scheduler.lr_warmup_iters * batch_size
        or (scheduler.lr_warmup_fraction or 0) * decay_samples
    )
    if decay_samples and warmup_samples >= decay_samples:
        yield (
            f"The warm-up of {warmup_samples / batch_size:g} steps is cut to the schedule's "
            f"{decay_samples / batch_size:g}, so the learning rate never decays. "
            "Shorten it, as with scheduler.lr_warmup_fraction=0.1."
        )
    final_decay_samples = scheduler.wsd_decay_steps or 0
    if scheduler.lr_decay_style == "WSD" and final_decay_samples > decay_samples:
        yield (
            f"The final decay of {final_decay_samples / batch_size:g} steps is longer than the schedule, so the rate "
            "never reaches optimizer.lr. Lower scheduler.lr_wsd_decay_iters."
        )
    if config.optimizer.lr == 0 and not config.validation.skip_train:
        yield "optimizer.lr is 0, so nothing is learned."


def too_few_samples_problems(config: Config, ranks: int, epochs: float, epoch_size: int) -> Iterator[str]:
    """Refuse a run whose epochs, of `epoch_size` samples each, do not fill one global batch."""
    batch_size = config.train.global_batch_size
    samples = epochs * epoch_size
    if int(samples) >= batch_size:
        return
    length = "One epoch is" if epochs == 1 else f"train.num_epochs={epochs:g} is"
    noun = "sample" if samples == 1 else "samples"
    remedies = [
        f"train for {math.ceil(batch_size / epoch_size)} epochs or more",
        "add data",
        "or give the length as train.train_iters",
    ]
    if smaller_batch := _smaller_batch_remedy(config, ranks, int(samples)):
        remedies.insert(0, smaller_batch)
    remedy = ", ".join(remedies)
    yield (
        f"{length} {samples:g} {noun} (a packed row is one), and a single "
        f"step of train.global_batch_size={batch_size} would train {batch_size / epoch_size:.3g} epochs. "
        f"{remedy[0].upper()}{remedy[1:]}."
    )


def _smaller_batch_remedy(config: Config, ranks: int, samples: int) -> str | None:
    """Say how to get a global batch of at most `samples`. That may take fewer ranks, as each needs a micro-batch."""
    ranks_per_replica = world_size(config.model, 1)
    for candidate_ranks in range(ranks, 0, -ranks_per_replica):
        smallest = _smallest_global_batch(config, candidate_ranks)
        if smallest > samples:
            continue
        batch_size = samples - samples % smallest
        if candidate_ranks < ranks:
            return f"run fewer ranks, with --nproc {candidate_ranks} train.global_batch_size={batch_size}"
        if smallest == 1 and batch_size > 1:
            return f"set train.global_batch_size to {batch_size} or less"
        return f"set train.global_batch_size to {batch_size}"
    return None


def _smallest_global_batch(config: Config, ranks: int) -> int:
    """Return the size of which every global batch must be a multiple."""
    model = config.model
    parallel = Parallel.of(model, ranks)
    # Virtual pipeline stages take their micro-batches in groups.
    group_size = (model.microbatch_group_size_per_vp_stage or parallel.pp) if parallel.vp else 1
    return max(1, config.train.micro_batch_size * parallel.dp * group_size)


def epoch_warnings(config: Config, ranks: int, epochs: float, epoch_size: int, *, makes_rows: bool) -> Iterator[str]:
    """Warn if dropping the last partial batch leaves the run well short of its epochs.

    With `makes_rows`, the dataset makes each step's rows anew, so their number does not decide how much data it takes.
    """
    batch_size = config.train.global_batch_size
    steps = epochs * epoch_size // batch_size
    trained_epochs = steps * batch_size / epoch_size
    if 0 < trained_epochs < epochs * (1 - _EPOCH_TOLERANCE):
        if makes_rows:
            remedy = "Set train.train_iters to train on."
        elif batch_size > _smallest_global_batch(config, ranks):
            remedy = f"Lower train.global_batch_size from {batch_size} to come closer."
        else:
            remedy = "No smaller batch suits this layout, so set train.train_iters to train on."
        size = "" if makes_rows else f" of {epoch_size} samples"
        yield (
            f"The run trains {trained_epochs:.3g} epochs{size} instead of {epochs:g}, since the last "
            f"partial batch is dropped. {remedy}"
        )
