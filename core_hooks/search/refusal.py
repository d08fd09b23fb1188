"""Explain that no layout fits, and name the nearest jobs that would."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from core_hooks.api.secrets import hide_secrets
from core_hooks.config.offload import OFFLOAD_SLOT
from core_hooks.plan.base_weights import BASE_WEIGHTS_SLOT
from core_hooks.search import choices
from core_hooks.search.alternatives import (
    MAX_GPUS,
    fewest_gpus,
    finest_weight_format,
    first_count_that_fits,
    fits,
    fits_with_auto_speedups,
    usual_gpu_counts,
    with_lora,
)
from core_hooks.search.ranking import Ranking
from core_hooks.search.shorter_rows import longer_rows_with_lora, longest_row
from core_hooks.search.trials import Trials
from core_hooks.shape.model import Shape

_SEARCHED_KEYS = {
    *choices.PARALLEL_KEYS.values(),
    *choices.RECOMPUTE_KEYS,
    *choices.OFFLOAD_KEYS,
    *choices.MICRO_BATCH_KEYS,
    OFFLOAD_SLOT,
}


@dataclass(frozen=True)
class Refusal:
    """The reason why a job gets no layout, and the remedies."""

    sentences: Sequence[str]
    rounding_arguments: Sequence[str] = ()
    """If the job would fit only on rounded weights, these CLI arguments ask for that."""

    def __str__(self) -> str:
        return " ".join(self.sentences)

    def message(self, command: Sequence[str], *more_sentences: str) -> str:
        """End the text with the user's `command`, if there is one, changed so that it fits on rounded weights."""
        text = " ".join([*self.sentences, *more_sentences])
        if not (command and self.rounding_arguments):
            return text
        kept = [word for word in command if not word.startswith(f"{BASE_WEIGHTS_SLOT}=")]
        changed = shlex.join(hide_secrets([*kept, *self.rounding_arguments]))
        return f"{text}\nRounding changes what is learned. To accept that, run:\n  {changed}"


def explain_no_layout(trials: Trials, shape: Shape, ranks: int, *, lora_argument: str = "--lora") -> Refusal:
    """Write the whole message. `lora_argument` is the CLI argument with which this verb's user would ask for LoRA."""
    gpu = trials.machine.hardware.name
    fixed_keys = sorted(trials.fixed & _SEARCHED_KEYS)
    constraint = f" with your {' and '.join(fixed_keys)}" if fixed_keys else ""
    sentences = [f"No layout fits {gpu}:{ranks}{constraint}."]

    ranking = Ranking(trials, shape, ranks)
    leanest_gib = _leanest_gib(ranking)
    has_valid_layout = leanest_gib is not None
    if leanest_gib is None:
        sentences += _broken_rules(trials, shape, ranks)
    else:
        sentences.append(_explain_too_large(trials, leanest_gib, ranking.limit_gib))
        if trials.engine:
            sentences.append(
                f"In every layout, generating takes {trials.engine.awake:.1f} of each GPU, for a whole model and its "
                "KV cache. In distillation, that model is the larger of the student and the teacher."
            )
        if fits_with_auto_speedups(trials, shape, ranks):
            return Refusal([*sentences, "It would fit with speedups=auto."])

    fewest, fewest_in_whole_nodes = fewest_gpus(trials, shape)
    if fewest:
        alternative = f", or {fewest_in_whole_nodes} in whole nodes" if fewest_in_whole_nodes != fewest else ""
        sentences.append(f"The fewest GPUs that would do: {fewest} ({gpu}:{fewest}){alternative}.")
        if fewest < ranks:
            smaller_counts = [count for count in usual_gpu_counts(trials) if count < ranks]
            usable = first_count_that_fits(trials, shape, reversed(smaller_counts))
            sentences.append(f"Of your {ranks}, it can use {usable}.")
    elif has_valid_layout:
        sentences.append(f"No number of these GPUs up to {MAX_GPUS:,} would do.")

    if not has_valid_layout:
        if fewest and trials.config.peft is None:
            sentences.append("LoRA would not change that.")
        return Refusal(sentences)

    if row := longest_row(trials, shape, ranks):
        sentences += row.sentences(f"Rows of up to {row.length:,} tokens would fit on {ranks}")
    elif not fewest:
        sentences.append(f"{'Take a smaller model' if trials.engine else 'Shorten the rows'}, or take larger GPUs.")

    # A weight format changes convergence, so none is offered when plain LoRA or a shorter row is enough.
    if trials.config.peft is None and fits(with_lora(trials), shape, ranks):
        return Refusal([*sentences, f"LoRA would fit on {ranks}: add {lora_argument}."])
    if row and row.holds_every_sample:
        return Refusal(sentences)
    advice = _rounding_advice(trials, shape, ranks, lora_argument, more_gpus_help=bool(fewest))
    sentences += advice.sentences
    if not advice.rounding_arguments:
        sentences += longer_rows_with_lora(trials, shape, ranks, row, lora_argument)
    return replace(advice, sentences=sentences)


def _leanest_gib(ranking: Ranking) -> float | None:
    """Return the least memory that any layout needs on a GPU, or None if no layout is valid."""
    trials = (ranking.leanest_trial(candidate) for candidate in ranking.candidates(largest_ep_only=True))
    return min((trial.memory_gib for trial in trials if trial), default=None)


def _explain_too_large(trials: Trials, leanest_gib: float, limit_gib: float) -> str:
    if leanest_gib <= limit_gib:
        return "The GPUs would hold it with offload, but this node's memory would not."
    capacity = trials.machine.hardware.memory_gib
    return (
        f"The leanest needs {leanest_gib:.1f} GiB on each GPU, and a plan may take {limit_gib:.1f} of its "
        f"{capacity:.1f}."
    )


def _broken_rules(trials: Trials, shape: Shape, ranks: int) -> list[str]:
    """Return the problems of a layout that divides the model and the batch, or else those of the job as it is."""
    layout = next(choices.parallel_layouts(trials, shape, ranks, largest_ep_only=True), None)
    if layout and (problems := trials.problems(layout, ranks)):
        return problems
    gpus = f"{ranks} GPUs" if ranks > 1 else "one GPU"
    return [f"Its heads, layers, rows and batch do not divide over {gpus}.", *trials.problems({}, ranks)]


def _rounding_advice(trials: Trials, shape: Shape, ranks: int, lora_argument: str, *, more_gpus_help: bool) -> Refusal:
    """For a job that plain LoRA would not fit, say whether it would on quantized base weights."""
    sentences = []
    if trials.config.peft is None:
        fewest = fewest_gpus(with_lora(trials), shape)[0] if more_gpus_help else None
        alternative = f", but would on {fewest}" if fewest else ""
        sentences.append(f"LoRA would not fit on {ranks} either{alternative}.")

    override = finest_weight_format(trials, shape, ranks)
    if override is None:
        return Refusal(sentences)
    arguments = [override] if trials.config.peft else [lora_argument, override]
    sentences.append(f"LoRA on rounded weights would fit on {ranks}: add {shlex.join(arguments)}.")
    return Refusal(sentences, arguments)
