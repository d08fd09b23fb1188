"""For a job that fits in no layout, find the GPUs, the row length or the weight format with which it would."""

import math
from bisect import bisect_left
from collections.abc import Iterable

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import WeightFormat
from core_hooks.config.adapter import named_adapter
from core_hooks.estimate.memory.estimate import GIB
from core_hooks.estimate.memory.parameters import count_parameters
from core_hooks.estimate.speed.cards import gpu_spec
from core_hooks.plan.base_weights import BASE_WEIGHTS_SLOT, requested_format
from core_hooks.plan.selection import select_components
from core_hooks.plan.settle import draft_config
from core_hooks.search.ranking import Ranking
from core_hooks.search.trials import Trials
from core_hooks.shape.model import Shape

MAX_GPUS = 1024
_ROW_STEP = 1024
"""A shorter row is a multiple of this, which the usual sizes of TP and CP divide."""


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
    ranking = Ranking(trials, shape, ranks)
    candidates = ranking.candidates(largest_ep_only=True)
    return any(ranking.could_fit(candidate) and any(ranking.fitting_trials(candidate)) for candidate in candidates)


def fits_with_auto_speedups(trials: Trials, shape: Shape, ranks: int) -> bool:
    """Say whether the speedups that the user has named, or left out, are what keeps the job from fitting."""
    if trials.request.selected("speedups") in (None, "auto"):
        return False
    request = trials.request.with_overrides(["speedups=auto"])
    auto = Trials(request, trials.machine, trials.components, trials.config, trials.fixed, trials.rows)
    return fits(auto, shape, ranks)


def with_lora(trials: Trials, *overrides: str) -> Trials:
    config = trials.edited_config({})
    config.peft = config.peft or named_adapter("lora", config.model)
    request = trials.request.with_overrides(overrides)
    return Trials(request, trials.machine, trials.components, config, trials.fixed, trials.rows)


def finest_weight_format(trials: Trials, shape: Shape, ranks: int) -> str | None:
    """Return the override for the finest format on which LoRA fits. A user who has said `none` is offered none."""
    if trials.request.selected(BASE_WEIGHTS_SLOT) == "none":
        return None
    for entry in sorted(trials.request.catalog.entries(WeightFormat), key=lambda each: -each.record.bytes_per_weight):
        override = f"{BASE_WEIGHTS_SLOT}={entry.record.name}"
        if fits(with_lora(trials, override), shape, ranks):
            return override
    return None


def longest_row_on_rounded_weights(trials: Trials, shape: Shape, ranks: int) -> tuple[str, int] | None:
    """Return the override for the smallest weight format, and the longest row with which a LoRA job then fits."""
    formats = trials.request.catalog.entries(WeightFormat)
    if not (formats and trials.config.peft) or trials.request.selected(BASE_WEIGHTS_SLOT):
        return None
    override = f"{BASE_WEIGHTS_SLOT}={min(formats, key=lambda each: each.record.bytes_per_weight).record.name}"
    length = longest_row(with_lora(trials, override), shape, ranks)
    return (override, length) if length else None


def longest_row(trials: Trials, shape: Shape, ranks: int) -> int | None:
    """Return the longest row that fits, among those that are shorter than the job's own."""

    def is_too_long(length: int) -> bool:
        # A recipe derives other fields from the length, such as those of its dataset, so the config is built anew.
        request = trials.request.with_overrides([f"model.seq_length={length}"])
        try:
            config = draft_config(select_components(request, trials.machine))
        except MegaplugError:
            return True
        shorter = Trials(request, trials.machine, trials.components, config, trials.fixed, trials.rows)
        return not fits(shorter, shape, ranks)

    lengths = range(_ROW_STEP, trials.config.model.seq_length, _ROW_STEP)
    if not lengths or is_too_long(lengths[0]):
        return None
    return lengths[bisect_left(lengths, True, lo=1, key=is_too_long) - 1]
