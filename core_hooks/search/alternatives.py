"""For a job that fits in no layout, find the GPUs, the speedups or the weight format with which it would."""

import math
from collections.abc import Iterable, Iterator

from core_hooks.api.records import WeightFormat
from core_hooks.config.adapter import named_adapter
from core_hooks.estimate.memory.estimate import GIB
from core_hooks.estimate.memory.parameters import count_parameters
from core_hooks.estimate.speed.cards import gpu_spec
from core_hooks.plan.base_weights import BASE_WEIGHTS_SLOT, requested_format
from core_hooks.search.ranking import Ranking
from core_hooks.search.trials import Trial, Trials
from core_hooks.shape.model import Shape

MAX_GPUS = 1024


def fewest_gpus(trials: Trials, shape: Shape) -> tuple[int | None, int | None]:
    """Return the fewest GPUs that fit the job, and the fewest among the usual counts.

    There are few usual counts, so the second number is found first, and limits the search for the other.
    """
    usual_counts = usual_gpu_counts(trials)
    fewest_usual = first_count_that_fits(trials, shape, usual_counts)
    if fewest_usual is None:
        return None, None
    # The lower bound on the GPUs is at most one node of eight below the first usual count.
    lowest = max(usual_counts[0] - 8, 1)
    other_counts = (count for count in range(lowest, fewest_usual) if count not in usual_counts)
    return first_count_that_fits(trials, shape, other_counts) or fewest_usual, fewest_usual


def usual_gpu_counts(trials: Trials) -> list[int]:
    """List the counts within one node and those of whole nodes, if they can hold the weights and their gradients."""
    hardware = trials.machine.hardware
    config = trials.config
    weight_format = requested_format(trials.request)
    bytes_per_weight = weight_format.record.bytes_per_weight if weight_format else config.model.params_dtype.itemsize
    needed_gib = (count_parameters(config, trials.components.provider) or 0) * bytes_per_weight / GIB
    if config.peft is None:
        needed_gib *= 2
    lower_bound = math.ceil(needed_gib / (hardware.memory_gib or 1))
    node_size = gpu_spec(hardware).gpus_per_node
    counts = (*range(1, node_size), *range(node_size, MAX_GPUS + 1, node_size))
    return [count for count in counts if count >= lower_bound]


def first_count_that_fits(trials: Trials, shape: Shape, counts: Iterable[int]) -> int | None:
    return next((count for count in counts if fits(trials, shape, count)), None)


def fits(trials: Trials, shape: Shape, ranks: int) -> bool:
    return any(fitting_trials(trials, shape, ranks))


def fitting_trials(trials: Trials, shape: Shape, ranks: int) -> Iterator[Trial]:
    """Yield the trials that fit, among the layouts with the largest EP."""
    ranking = Ranking(trials, shape, ranks)
    for candidate in filter(ranking.could_fit, ranking.candidates(largest_ep_only=True)):
        yield from ranking.fitting_trials(candidate)


def fits_with_auto_speedups(trials: Trials, shape: Shape, ranks: int) -> bool:
    """Say whether the speedups that the user has named, or left out, are what keeps the job from fitting."""
    if trials.request.selected("speedups") in (None, "auto"):
        return False
    request = trials.request.with_overrides(["speedups=auto"])
    return fits(trials.with_job(request, trials.config), shape, ranks)


def with_lora(trials: Trials, *overrides: str) -> Trials:
    config = trials.edited_config({})
    config.peft = config.peft or named_adapter("lora", config.model)
    request = trials.request.with_overrides(overrides)
    return trials.with_job(request, config)


def finest_weight_format(trials: Trials, shape: Shape, ranks: int) -> str | None:
    """Return the override for the finest format on which LoRA fits. A user who has said `none` is offered none."""
    if trials.request.selected(BASE_WEIGHTS_SLOT) == "none":
        return None
    for entry in sorted(trials.request.catalog.entries(WeightFormat), key=lambda each: -each.record.bytes_per_weight):
        override = f"{BASE_WEIGHTS_SLOT}={entry.record.name}"
        if fits(with_lora(trials, override), shape, ranks):
            return override
    return None
