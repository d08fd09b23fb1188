"""Choose the settings that the user left open. This runs in a worker, since it builds Bridge's config.

The sizes come first: the sequence length, the batch, and the other settings that follow from the data. The parallel
layout is then searched for those sizes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Machine
from core_hooks.api.records import FoundData
from core_hooks.api.types import Config
from core_hooks.check.positions import how_to_extend, trained_positions
from core_hooks.config.build import VALIDATION_DATA
from core_hooks.config.components import choose_platform
from core_hooks.launch.worker import Worker
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.plan import Plan
from core_hooks.plan.weights import lacks_base
from core_hooks.request.request import Request
from core_hooks.search import Measured, find_layouts
from core_hooks.stack.probe import this_machine
from core_hooks.verbs.train import sizes
from core_hooks.verbs.train.job import without_keys
from core_hooks.verbs.train.record import Choice, overrides_of

_CHECKPOINTS_KEPT = 2


def choose_in_worker(
    worker: Worker, found: dict[str, Any] | None, ranks: int, command: Sequence[str] = ()
) -> dict[str, Any]:
    """Call `choose` for this machine. The arguments and the result are JSON values."""
    machine = this_machine()
    machine = replace(machine, hardware=replace(machine.hardware, count=ranks))
    size_choices, layout = choose(worker.request, FoundData(**found) if found else None, machine, command)
    return {"sizes": [asdict(choice) for choice in size_choices], "layout": asdict(layout)}


def choose(
    request: Request, found: FoundData | None, machine: Machine, command: Sequence[str] = ()
) -> tuple[list[Choice], Choice]:
    """Return the sizes and the layout for one rank on each device of `machine`.

    `found` is None on a resume, whose request has its sizes already. A refusal may repeat the user's `command`.
    """
    ranks = machine.hardware.count
    size_choices = []
    measured = None
    if found:
        plan = plan_without_data(request, machine, ranks=ranks)
        if lacks_base(plan.config):
            raise MegaplugError("LoRA needs weights to adapt, and this model has none. Give a hub name or a folder.")
        if choose_sizes := plan.components.objective.record.choose_sizes:
            choices = [Choice(list(each), reason) for each, reason in choose_sizes(plan.config, request.given, ranks)]
        else:
            lengths = _sample_lengths(plan)
            measured = Measured(lengths.counts, are_documents=found.task == "pretrain")
            choices = list(_choose_sizes(plan, found, lengths, ranks))
        for choice in choices:
            if overrides := without_keys(choice.overrides, request.given):
                size_choices.append(replace(choice, overrides=overrides))
    sized_request = request.with_overrides(overrides_of(size_choices))
    # `with_overrides` always sets `ignore_memory`, so the user's flag is passed on by itself.
    return size_choices, _choose_layout(sized_request, machine, measured, command, ignore_memory=request.ignore_memory)


def _sample_lengths(plan: Plan) -> sizes.Lengths:
    source = plan.components.source
    if not (source and source.sample_lengths):
        raise MegaplugError("This kind of data cannot be measured before it is read. Train on it with `megaplug run`.")
    counts = source.sample_lengths(plan.config)
    if not counts:
        raise MegaplugError("The data has no sample to learn from. `megaplug data inspect` shows how it is read.")
    return sizes.Lengths(counts)


def _choose_sizes(plan: Plan, found: FoundData, lengths: sizes.Lengths, ranks: int) -> Iterator[Choice]:
    """Yield every choice. The caller drops those of their overrides that the user has set."""
    config = plan.config
    user_keys = plan.request.given
    is_pretraining = found.task == "pretrain"

    seq_length = config.model.seq_length
    is_seq_length_given = bool(user_keys & {"model.seq_length", "dataset.seq_length"})
    if not is_seq_length_given:
        max_positions = trained_positions(config)
        seq_length = sizes.choose_seq_length(lengths, found.task, ranks, max_positions)
        if not (is_pretraining or lengths.up_to(seq_length).counts or "dataset.overlong" in user_keys):
            raise MegaplugError(
                f"Every sample is longer than the {seq_length:,} positions that the model was trained for. "
                f"Shorten them, or {how_to_extend(config, seq_length, lengths.longest)}."
            )
        yield Choice([f"model.seq_length={seq_length}"], _seq_length_reason(lengths, found, seq_length, max_positions))
        if not is_pretraining and sizes.can_drop_outliers(lengths, seq_length) and hasattr(config.dataset, "overlong"):
            yield Choice(["dataset.overlong=drop"], "the longer samples are at most 1% of all, and are left out")

    overlong_note = ""
    if not is_pretraining and 0 < lengths.count_longer_than(seq_length) < lengths.samples:
        overlong_note = _overlong_note(config, lengths, seq_length, with_count=is_seq_length_given)
        lengths = lengths.up_to(seq_length)

    batch_size = config.train.global_batch_size
    if "train.global_batch_size" not in user_keys:
        batch_size = sizes.choose_batch_size(lengths, found.task, seq_length, ranks * config.train.micro_batch_size)
    tokens_per_step = seq_length * batch_size
    steps = config.train.train_iters or (config.train.num_epochs or 1) * lengths.tokens / tokens_per_step
    lr_scale = 1 if "optimizer.lr" in user_keys else found.rate_scale
    peak_lr = config.optimizer.lr * lr_scale
    yield Choice(
        [f"train.global_batch_size={batch_size}"],
        f"{tokens_per_step:,} tokens a step, so about {math.ceil(steps):,} steps at a rate of up to {peak_lr:g}; "
        f"the data has about {lengths.tokens:,} tokens{overlong_note}",
    )
    if lr_scale != 1:
        rates = {"lr": config.optimizer.lr, "min_lr": config.optimizer.min_lr}
        overrides = [f"optimizer.{name}={rate * lr_scale:.3g}" for name, rate in rates.items() if rate]
        yield Choice(overrides, f"{found.kind} take a lower rate than the recipe's")

    interval = sizes.choose_interval(steps)
    has_spare_rows = lengths.tokens > (batch_size + 1) * seq_length
    yield from _choose_validation(plan, found, lengths, interval, has_spare_rows=has_spare_rows)
    yield Choice(
        [f"checkpoint.save_interval={interval}", f"checkpoint.most_recent_k={_CHECKPOINTS_KEPT}"],
        "keeps the latest checkpoints, and the best",
    )


def _choose_validation(
    plan: Plan, found: FoundData, lengths: sizes.Lengths, interval: int, *, has_spare_rows: bool
) -> Iterator[Choice]:
    """Hold out some of the data, unless the user has named validation data or has turned validation off."""
    user_keys = plan.request.given
    validates = plan.config.validation.eval_iters != 0
    is_turned_off = "validation.eval_iters" in user_keys and not validates
    has_validation_data = any(VALIDATION_DATA.fullmatch(key) for key in user_keys)
    if found.holdout and not is_turned_off and not has_validation_data:
        validates = has_spare_rows
        if validates:
            share = f"{sizes.choose_validation_share(lengths):.9f}".rstrip("0")
            yield Choice([f"{found.holdout}={share}"], "held out for validation")
        else:
            yield Choice(["validation.eval_iters=0"], "the data is too little to hold any out")
    if validates:
        every = plan.config.validation.eval_interval if "validation.eval_interval" in user_keys else interval
        yield Choice(
            ["validation.start_eval_at_iter=0", f"validation.eval_interval={interval}"],
            f"validates before the first step, every {every} steps, and after the last",
        )


def _seq_length_reason(lengths: sizes.Lengths, found: FoundData, seq_length: int, max_positions: int | None) -> str:
    if found.task == "pretrain":
        return "a longer document is split across rows"
    overlong = lengths.count_longer_than(seq_length)
    if not overlong:
        return f"samples of up to {lengths.longest:,} tokens are packed into rows of this length"
    limit = "the model has no more positions" if seq_length == max_positions else "--seq-length takes longer ones"
    return f"about {overlong:,} of {lengths.samples:,} samples are longer, up to {lengths.longest:,} tokens; {limit}"


def _overlong_note(config: Config, lengths: sizes.Lengths, seq_length: int, *, with_count: bool) -> str:
    """Say that the count of tokens leaves out the overlong samples. A chosen length's reason has their number."""
    note = ", without the longer ones"
    if with_count:
        overlong = lengths.count_longer_than(seq_length)
        note = f", without about {overlong:,} of its {lengths.samples:,} samples, which are longer than a row"
    needs_setting = not getattr(config.dataset, "overlong", True)
    if needs_setting and not sizes.can_drop_outliers(lengths, seq_length):
        note += ". That is over 1%, which the run will refuse unless dataset.overlong is set"
    return note


def _choose_layout(
    request: Request, machine: Machine, measured: Measured | None, command: Sequence[str], *, ignore_memory: bool
) -> Choice:
    search = find_layouts(request, machine, machine.hardware.count, count=1, measured=measured)
    if search.layouts:
        best = search.layouts[0]
        reason = f"the fastest layout that fits, with about {best.memory_gib:.1f} GiB a GPU"
        if best.host_memory_gib:
            reason += f", and {math.ceil(best.host_memory_gib)} GiB of CPU memory"
        if search.rows and search.rows.error:
            reason += f". {search.rows.note} {search.rows.error}"
        return Choice(best.overrides, reason)
    assert search.refusal, "A search without layouts gives its reason."
    if search.can_size and not ignore_memory:
        raise MegaplugError(search.refusal.message(command, "--ignore-memory tries anyway."))
    # A search confirms the layout that it finds. Without one, a dry run would print a command that is refused.
    plan_without_data(request, machine, ranks=machine.hardware.count).checked()
    on_cpu = choose_platform(request, machine).record.device == "cpu"
    return Choice([], "none is searched for on the CPU" if on_cpu else str(search.refusal))
