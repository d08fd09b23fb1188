"""For a job that fits in no layout, find the longest row with which it would, and say what that row costs."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import WeightFormat
from core_hooks.estimate.node import offloaded_gib_per_node
from core_hooks.plan.base_weights import BASE_WEIGHTS_SLOT
from core_hooks.plan.selection import select_components
from core_hooks.plan.settle import draft_config
from core_hooks.search.alternatives import fits, fitting_trials, with_lora
from core_hooks.search.trials import Trials
from core_hooks.shape.model import Shape

_ROW_STEP = 1024
"""A shorter row is a multiple of this, which the usual sizes of TP and CP divide."""


@dataclass(frozen=True)
class ShorterRow:
    length: int
    cpu_memory_gib: float
    """Offload takes at least this much of a node's memory."""

    overlong_share: float | None
    """This share of the data's samples is longer than the row. It is None if their lengths are unknown."""

    can_truncate: bool
    """The dataset has the setting `overlong`."""

    @property
    def holds_every_sample(self) -> bool:
        return self.overlong_share == 0

    def sentences(self, claim: str, arguments: Sequence[str] = ()) -> Iterator[str]:
        """`claim` says that such rows fit. `arguments` are what the user must add beside the length."""
        yield f"{claim}: add {shlex.join([*arguments, f'model.seq_length={self.length}'])}."
        if self.cpu_memory_gib:
            yield f"That takes {math.ceil(self.cpu_memory_gib)} GiB of CPU memory a node."
        if self.holds_every_sample:
            yield "Every sample fits in such a row."
        elif self.overlong_share:
            remedy = "; dataset.overlong=truncate would cut them, and drop any whose answer lies beyond the cut"
            share = f"About {100 * self.overlong_share:.3g}% of your samples are longer"
            yield f"{share}{remedy}." if self.can_truncate else f"{share}."


def longest_row(trials: Trials, shape: Shape, ranks: int, *, beyond: int = 0) -> ShorterRow | None:
    """Return the longest row that fits, among those that are longer than `beyond` and shorter than the job's own."""

    def with_length(length: int) -> Trials:
        # A recipe derives other fields from the length, such as those of its dataset, so the config is built anew.
        request = trials.request.with_overrides([f"model.seq_length={length}"])
        config = draft_config(select_components(request, trials.machine))
        return trials.with_job(request, config)

    def is_too_long(length: int) -> bool:
        try:
            shorter = with_length(length)
        except MegaplugError:
            return True
        return not fits(shorter, shape, ranks)

    lengths = range(beyond + _ROW_STEP, trials.config.model.seq_length, _ROW_STEP)
    if not lengths or is_too_long(lengths[0]):
        return None
    length = lengths[bisect_left(lengths, True, lo=1, key=is_too_long) - 1]
    fitting = fitting_trials(with_length(length), shape, ranks)
    cpu_memory_gib = min(offloaded_gib_per_node(trial.job, trials.machine) for trial in fitting)
    samples = trials.rows.whole_samples
    overlong_share = samples.share_longer_than(length) if samples else None
    return ShorterRow(length, cpu_memory_gib, overlong_share, hasattr(trials.config.dataset, "overlong"))


def longer_rows_with_lora(
    trials: Trials, shape: Shape, ranks: int, row: ShorterRow | None, lora_argument: str
) -> Iterator[str]:
    """Name the rows beyond `row` that LoRA would allow, and then those on rounded weights, until one is enough."""
    lacks_lora = trials.config.peft is None
    overrides = ["peft=lora"] if lacks_lora else []
    arguments = [lora_argument] if lacks_lora else []
    options: list[tuple[str, list[str]]] = [("With LoRA", [])] if lacks_lora else []
    formats = [entry.record for entry in trials.request.catalog.entries(WeightFormat)]
    if formats and not trials.request.selected(BASE_WEIGHTS_SLOT):
        smallest = min(formats, key=lambda each: each.bytes_per_weight)
        options.append(("On rounded weights", [f"{BASE_WEIGHTS_SLOT}={smallest.name}"]))
    for condition, more in options:
        if row and row.holds_every_sample:
            return
        if longer := longest_row(with_lora(trials, *overrides, *more), shape, ranks, beyond=row.length if row else 0):
            row = longer
            yield from row.sentences(f"{condition}, rows of up to {row.length:,} tokens would fit", [*arguments, *more])
