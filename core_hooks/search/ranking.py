"""Rank the layouts that fit. Only promising ones get their recompute, micro-batch and offload tuned."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from core_hooks.check.layout.batches import batch_problems
from core_hooks.config.offload import OFFLOAD_SLOT, WITH_EMBEDDING, possible_offloads
from core_hooks.estimate.memory.estimate import GIB
from core_hooks.estimate.memory.state import state_bytes
from core_hooks.estimate.node import cpu_memory_gib, offloaded_gib_per_node
from core_hooks.plan.memory import SAFE_MEMORY_SHARE, safe_gib
from core_hooks.search import choices
from core_hooks.search.trials import Settings, Trial, Trials
from core_hooks.shape.model import Shape

_OFFLOAD_STEPS = 10
"""The optimizer is offloaded in this many equal steps."""

_MULTI_GPU_MEMORY_SHARE = 0.9
"""This share leaves room for NCCL's buffers and for unbalanced experts, neither of which is estimated."""

_NODE_MEMORY_SHARE = 0.9
"""The ranks' own processes and the system need the rest of a node's CPU memory."""

_UNCERTAIN_SPEED_FACTOR = 0.9
"""Offload and the loss of CUDA graphs may cost more than is estimated, so such a trial's speed is discounted."""

_FULL_GPU_PENALTY = 0.03
"""A slight gain is not worth a fuller GPU, so a trial at the memory limit loses this share of its score."""


@dataclass(frozen=True)
class Candidate:
    """A valid parallel layout before tuning, with one row per micro-batch and no offload."""

    settings: Settings
    trial: Trial


@dataclass(frozen=True, order=True)
class _QueueEntry:
    """The heap pops the highest speed first, and among equal speeds the earliest entry."""

    negative_speed: float
    arrival: int
    candidate: Candidate = field(compare=False)
    tuned: Trial | None = field(compare=False, default=None)
    """While this is None, the speed is only an upper bound."""


def rankings(trials: Trials, shape: Shape, ranks: int) -> list["Ranking"]:
    """Return the rankings to try in turn. Each allows more than the one before, and offloaded activations come last."""
    shares = [_MULTI_GPU_MEMORY_SHARE, SAFE_MEMORY_SHARE] if ranks > 1 else [SAFE_MEMORY_SHARE]
    return [
        Ranking(trials, shape, ranks, share, offloads_activations=offloads)
        for offloads in (False, True)
        for share in shares
    ]


class Ranking:
    """Searches the layouts on `ranks` GPUs that take at most `memory_share` of each GPU's memory."""

    def __init__(
        self,
        trials: Trials,
        shape: Shape,
        ranks: int,
        memory_share: float = SAFE_MEMORY_SHARE,
        *,
        offloads_activations: bool = True,
    ) -> None:
        self._offloads_activations = offloads_activations
        self._trials = trials
        self._shape = shape
        self._ranks = ranks
        self.limit_gib = safe_gib(trials.machine.hardware.memory_gib or 0, memory_share)

    def candidates(self, *, largest_ep_only: bool = False) -> Iterator[Candidate]:
        """Yield each valid parallel layout, whether or not it fits."""
        trials = self._trials
        for layout in choices.parallel_layouts(trials, self._shape, self._ranks, largest_ep_only=largest_ep_only):
            with_own_budget = {**layout, **choices.offload_settings(trials, 0)}
            cp = layout[choices.PARALLEL_KEYS["cp"]]
            with_one_row = {**with_own_budget, **choices.micro_batch_settings(trials, cp, 1)}
            if not trials.is_valid(with_one_row, self._ranks):
                continue
            one_row = self._estimate(with_one_row)

            # The job keeps its own token budget if nothing acts on it, or if a component cannot run without it.
            changes_budget = choices.TOKEN_BUDGET in trials.changes(with_one_row)
            if changes_budget and not trials.config.model.sequence_packing_scheduler:
                own_budget = self._estimate(with_own_budget)
                if own_budget and (not one_row or own_budget.tokens == one_row.tokens):
                    yield Candidate(with_own_budget, own_budget)
                    continue
            if one_row:
                yield Candidate(with_one_row, one_row)

    def leanest_trial(self, candidate: Candidate) -> Trial | None:
        """Estimate the candidate with as much recompute and offload as possible."""
        offload = choices.offload_settings(self._trials, 1.0 if choices.can_offload(self._trials) else 0)
        trials = (self._estimate(candidate.settings, level, offload) for level in reversed(self._levels(candidate)))
        # A speedup may refuse offload, so this takes the last two levels that can run.
        # They may differ in their segments' length, and either may need less memory.
        return min(islice(filter(None, trials), 2), key=lambda trial: trial.memory_gib, default=None)

    def could_fit(self, candidate: Candidate) -> bool:
        """Whether the candidate's leanest trial fits the GPU."""
        job = candidate.trial.job
        # Of the weights and gradients, only the embedding can leave the GPU. This test costs less than a trial.
        room = self.limit_gib * GIB
        if WITH_EMBEDDING in possible_offloads(job.config):
            room += (job.vocab_size or 0) * job.config.model.hidden_size * job.config.model.params_dtype.itemsize
        states = (state_bytes(job.config, job.parallel, stage.parameters) for stage in job.stages)
        if any(state.weights + state.gradients > room for state in states):
            return False
        leanest = self.leanest_trial(candidate)
        return leanest is not None and leanest.memory_gib <= self.limit_gib

    def fastest_first(self) -> Iterator[Trial]:
        """Yield the best trial of each parallel layout, in order of speed.

        This is a best-first search. A layout is tuned only when its upper bound is the highest speed in the queue.
        """
        arrivals = count()
        queue = [
            _QueueEntry(-self._speed_bound(candidate), next(arrivals), candidate)
            for candidate in self.candidates()
            if self.could_fit(candidate)
        ]
        heapq.heapify(queue)
        while queue:
            entry = heapq.heappop(queue)
            if entry.tuned:
                yield entry.tuned
                continue
            best = max(self.fitting_trials(entry.candidate), key=self._score, default=None)
            if best:
                heapq.heappush(queue, _QueueEntry(-best.speed, next(arrivals), entry.candidate, best))

    def fitting_trials(self, candidate: Candidate) -> Iterator[Trial]:
        """For each size of micro-batch, yield every level of recompute up to the first that fits without offload."""
        levels = self._levels(candidate)
        for settings, _ in self._growing_micro_batches(candidate.settings, candidate.trial):
            any_fits = False
            for level in levels:
                trial = self._estimate(settings, level)
                if trial is None or not self._fits_node(trial):
                    continue
                if trial.memory_gib <= self.limit_gib:
                    any_fits = True
                    yield trial
                    break
                if offloaded := self._with_least_offload(settings, level, trial):
                    any_fits = True
                    yield offloaded
            if not any_fits:
                # A larger micro-batch would only need more memory.
                return
            # Activations are offloaded to make a job fit, and not to enlarge its micro-batch.
            levels = [level for level in levels if OFFLOAD_SLOT not in level]

    def _levels(self, candidate: Candidate) -> list[Settings]:
        levels = choices.recompute_levels(self._trials, candidate.trial.job)
        return [level for level in levels if self._offloads_activations or OFFLOAD_SLOT not in level]

    def _speed_bound(self, candidate: Candidate) -> float:
        """Return the layout's speed with unlimited memory, which no tuned trial of it can exceed."""
        least_recompute = self._levels(candidate)[0]
        trials = self._growing_micro_batches({**candidate.settings, **least_recompute}, candidate.trial)
        return max((trial.speed for _, trial in trials), default=candidate.trial.speed)

    def _score(self, trial: Trial) -> float:
        score = trial.speed
        if trial.settings.keys() & {choices.OFFLOAD_FRACTION, "model.cuda_graph_impl"}:
            score *= _UNCERTAIN_SPEED_FACTOR
        return score * (1 - _FULL_GPU_PENALTY * trial.memory_gib / self.limit_gib)

    def _growing_micro_batches(self, settings: Settings, untuned: Trial) -> Iterator[tuple[Settings, Trial]]:
        """Yield the settings and the trial for more and more rows, as long as that enlarges the micro-batch."""
        previous_tokens = 0.0
        for micro_batch in ({}, *choices.larger_micro_batches(self._trials, untuned.job)):
            trial = self._estimate(settings, micro_batch)
            if trial is None or trial.tokens <= previous_tokens:
                return
            previous_tokens = trial.tokens
            if not any(batch_problems(trial.job.config, trial.job.parallel)):
                yield {**settings, **micro_batch}, trial

    def _with_least_offload(self, settings: Settings, recompute: Settings, too_large: Trial) -> Trial | None:
        """Offload just enough of the optimizer for the trial to fit. Return None if the GPU or the CPU lacks room."""
        optimizer_gib = too_large.memory["optimizer"]
        if not (choices.can_offload(self._trials) and optimizer_gib):
            return None
        fewest_steps = math.ceil((too_large.memory_gib - self.limit_gib) / optimizer_gib * _OFFLOAD_STEPS)
        for steps in range(fewest_steps, _OFFLOAD_STEPS + 1):
            trial = self._estimate(settings, recompute, choices.offload_settings(self._trials, steps / _OFFLOAD_STEPS))
            if trial and trial.memory_gib <= self.limit_gib:
                return trial if self._fits_node(trial) else None
        return None

    def _fits_node(self, trial: Trial) -> bool:
        if not (OFFLOAD_SLOT in trial.backends or trial.job.config.optimizer.optimizer_cpu_offload):
            return True
        machine = self._trials.machine
        return offloaded_gib_per_node(trial.job, machine) <= cpu_memory_gib(machine) * _NODE_MEMORY_SHARE

    def _estimate(self, *parts: Settings) -> Trial | None:
        merged = {key: value for part in parts for key, value in part.items()}
        # The overrides are printed in this order, in which the two offload keys stand together at the end.
        ordered = dict(sorted(merged.items(), key=lambda item: item[0] in choices.OFFLOAD_KEYS))
        return self._trials.estimate(ordered, self._ranks)
