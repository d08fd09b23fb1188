"""Let the components of a run revise the estimates of memory and speed, which start from Megatron's own layers."""

from dataclasses import replace

from core_hooks.api.footprint import Footprint, checked_footprint
from core_hooks.api.machine import Machine
from core_hooks.api.records import WeightFormat
from core_hooks.api.types import Config
from core_hooks.api.work import Work, checked_work
from core_hooks.config.components import Backends
from core_hooks.config.offload import OFFLOAD_SLOT, offloads_embedding
from core_hooks.estimate.job import EMBEDDING, WEIGHT_MATRICES, Job
from core_hooks.estimate.memory.activations import ReviseFootprint
from core_hooks.estimate.memory.passes import SEGMENT_INPUTS
from core_hooks.estimate.speed.cards import gpu_spec
from core_hooks.estimate.speed.estimate import Assumptions, tokens_per_second


def memory_reviser(machine: Machine, config: Config, backends: Backends) -> ReviseFootprint:
    """Return a function that passes a footprint through the `memory` of each backend in turn."""

    def revise(footprint: Footprint) -> Footprint:
        if footprint.part == WEIGHT_MATRICES:
            return _with_weight_format(footprint, backends)
        if footprint.part == SEGMENT_INPUTS:
            return footprint.without("inputs") if OFFLOAD_SLOT in backends else footprint
        if footprint.part == EMBEDDING:
            return footprint.without("weight") if offloads_embedding(backends) else footprint
        for choice in backends.values():
            if not choice.record.memory:
                continue
            revised = choice.record.memory(machine, config, footprint)
            if revised is not footprint:
                footprint = checked_footprint(revised, choice.record.name)
        return footprint

    return revise


def _with_weight_format(footprint: Footprint, backends: Backends) -> Footprint:
    for choice in backends.values():
        if isinstance(choice.record, WeightFormat):
            return replace(footprint, kept={"weight": choice.record.bytes_per_weight})
    return footprint


def uses_token_budget(machine: Machine, config: Config, backends: Backends) -> bool:
    """Whether the token budget, `max_tokens_per_gpu`, makes a micro-batch longer than one row."""
    model = config.model
    if (model.max_seqlen_per_dp_cp_rank or 0) * model.context_parallel_size <= model.seq_length:
        return False
    if model.sequence_packing_scheduler:
        return True
    one_row = Footprint("micro_batch", model.seq_length)
    revise = memory_reviser(machine, config, backends)
    return revise(one_row).tokens > one_row.tokens


def estimate_speed(job: Job, machine: Machine, backends: Backends, assumptions: Assumptions) -> float:
    """Return the tokens per second of all ranks together."""

    def revise(work: Work) -> Work:
        for choice in backends.values():
            if not choice.record.work:
                continue
            revised = choice.record.work(machine, job.config, work)
            if revised is not work:
                work = checked_work(revised, choice.record.name)
        return work

    return tokens_per_second(job, gpu_spec(machine.hardware), revise, assumptions)
