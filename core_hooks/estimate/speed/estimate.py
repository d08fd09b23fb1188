"""Estimate the time of a step from its GEMMs, memory traffic, CPU overhead and communication."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from core_hooks.api.types import Config, ModelConfig
from core_hooks.api.work import Work
from core_hooks.estimate.job import Job, PipelineStage
from core_hooks.estimate.memory.activations import Activations
from core_hooks.estimate.memory.state import offload_fraction, owned_parameters
from core_hooks.estimate.speed.attention import attention_seconds
from core_hooks.estimate.speed.cards import GpuSpec
from core_hooks.estimate.speed.network import (
    Collective,
    block_collectives,
    data_parallel_collectives,
    pipeline_transfers,
)
from core_hooks.estimate.speed.rates import Rates
from core_hooks.estimate.speed.samples import SampleLengths
from core_hooks.estimate.speed.work import OPTIMIZER_WORK, WorkCounter
from core_hooks.shape.heads import attention_heads
from core_hooks.shape.linears import Block, mtp_layers
from core_hooks.shape.model import ATTENTION
from core_hooks.upstream.tree import read

type ReviseWork = Callable[[Work], Work]
"""Turns the work of Megatron's own layer into the work under the run's components."""

_OVERLAP_NORM = 4
"""The CPU runs ahead of the GPU, but not perfectly. A micro-batch takes the p-norm of their times, with this p."""

_CPU_MEMORY_BANDWIDTH = 12.5e9
"""One rank's CPU cores are assumed to reach this many bytes per second in Adam's update. It is a guess."""

_RECOMPUTE_OVERHEAD = 1.5
"""Repeating the forward pass multiplies a block's CPU overhead and communication by this factor."""


@dataclass(frozen=True)
class Assumptions:
    """What the estimate assumes about the data and the machine."""

    sample_lengths: SampleLengths | None = None
    """The samples in packed rows have these lengths, none above a row's. Without them, a sample fills the row."""

    supervised_share: float = 0.6
    """This share of a fine-tuning sample's tokens is supervised. In pretraining, all are."""

    has_network: bool = True
    """Without one, as in the benchmark, a collective of the layers is a copy on the GPU."""

    rates: Rates = field(default_factory=Rates)


@dataclass(frozen=True)
class _Seconds:
    gpu: float
    cpu: float
    network: float


def tokens_per_second(job: Job, gpu: GpuSpec, revise: ReviseWork, assumptions: Assumptions) -> float:
    """Return the throughput of all ranks together."""
    config = job.config
    parallel = job.parallel
    lengths = _sample_lengths(job, assumptions)
    if _is_pretraining(config):
        assumptions = replace(assumptions, supervised_share=1)
    # Under Core's packing scheduler, the global batch size counts samples instead of rows.
    item_length = lengths.mean if config.model.sequence_packing_scheduler else job.row_length
    step_tokens = config.train.global_batch_size * item_length
    rank_tokens = step_tokens / (parallel.dp * parallel.cp)
    micro_batches = math.ceil(rank_tokens / job.activations.tokens)

    mean_micro_batch = replace(job.activations, tokens=rank_tokens / micro_batches)
    timer = _StepTimer(job, mean_micro_batch, gpu, revise, assumptions, lengths)
    micro_batch_seconds = max(timer.micro_batch_seconds(stage) for stage in job.stages)
    optimizer_seconds = max(timer.optimizer_seconds(stage) for stage in job.stages)
    pipeline_bubble = (parallel.pp - 1) / (parallel.vp or 1)
    pass_seconds = micro_batch_seconds * (micro_batches + pipeline_bubble)
    return step_tokens / (pass_seconds + optimizer_seconds + assumptions.rates.step_ms / 1000)


def packs_samples(config: Config) -> bool:
    """Whether the samples' lengths bear on the speed. Otherwise attention covers the whole row, with its padding."""
    is_packed = config.model.sequence_packing_scheduler or read(config.dataset, "enable_offline_packing")
    return bool(is_packed) and not _is_pretraining(config)


def _is_pretraining(config: Config) -> bool:
    return not hasattr(config.dataset, "enable_offline_packing")


def _sample_lengths(job: Job, assumptions: Assumptions) -> SampleLengths:
    if assumptions.sample_lengths and packs_samples(job.config):
        return assumptions.sample_lengths
    # A packing scheduler's row follows the token budget, but no sample is longer than the sequence length.
    seq_length = job.config.model.seq_length
    length = seq_length if job.config.model.sequence_packing_scheduler else min(job.row_length, seq_length)
    return SampleLengths({length: 1})


class _StepTimer:
    """Times the parts of a step on one pipeline stage, for micro-batches of the size in `activations`."""

    def __init__(
        self,
        job: Job,
        activations: Activations,
        gpu: GpuSpec,
        revise: ReviseWork,
        assumptions: Assumptions,
        lengths: SampleLengths,
    ) -> None:
        self._job = job
        self._activations = activations
        self._gpu = gpu
        self._revise = revise
        self._assumptions = assumptions
        self._counter = WorkCounter(activations, assumptions.rates, lengths)
        self._cached_block_seconds = cache(self._block_seconds)
        self._optimizer_work = revise(OPTIMIZER_WORK)

    def micro_batch_seconds(self, stage: PipelineStage) -> float:
        """Time the forward and the backward pass of one micro-batch."""
        job = self._job
        chunks = list(stage.chunks)
        transfers = pipeline_transfers(self._activations)
        parts = [self._seconds(self._with_launches(Work("", 0), transfers), transfers)]
        if stage.is_last:
            chunks += [mtp_layers(job.shape, depth) for depth in range(job.shape.mtp_depth)]
            loss_work = self._counter.loss_work(job.vocab_size or 0, self._assumptions.supervised_share)
            parts.append(self._seconds(self._revise(loss_work), []))
        for layers in chunks:
            recomputed_layers = _count_recomputed_layers(job.config.model, len(layers))
            for index, layer in enumerate(layers):
                parts += [self._cached_block_seconds(block, index < recomputed_layers) for block in layer]
        gpu_seconds = sum(part.gpu + part.network for part in parts)
        cpu_seconds = sum(part.cpu for part in parts)
        return (gpu_seconds**_OVERLAP_NORM + cpu_seconds**_OVERLAP_NORM) ** (1 / _OVERLAP_NORM)

    def optimizer_seconds(self, stage: PipelineStage) -> float:
        """Time the optimizer step, with the data-parallel communication that the passes do not hide."""
        config = self._job.config
        parallel = self._job.parallel
        gpu = self._gpu
        # These two are seconds per parameter. Offload sends a gradient and receives a weight, 8 bytes in all.
        on_gpu = sum(self._optimizer_work.traffic.values()) / (gpu.memory_bandwidth * 1e9)
        on_cpu = 8 / (gpu.cpu_bandwidth * 1e9) + OPTIMIZER_WORK.traffic["update"] / _CPU_MEMORY_BANDWIDTH
        offloaded = offload_fraction(config)
        update = owned_parameters(config, parallel, stage.parameters) * ((1 - offloaded) * on_gpu + offloaded * on_cpu)
        collectives = data_parallel_collectives(config, parallel, stage.parameters)
        communication = self._network_seconds(collectives) if self._assumptions.has_network else 0
        return update + communication * _exposed_share(config)

    def _block_seconds(self, block: Block, is_fully_recomputed: bool) -> _Seconds:
        collectives = block_collectives(self._activations, block)
        work = self._revise(self._with_launches(self._counter.block_work(block), collectives))
        seconds = self._seconds(work, collectives)
        is_recomputed = is_fully_recomputed or self._job.activations.block_bytes(block).recomputes_gemms
        if is_recomputed:
            seconds = _Seconds(
                gpu=seconds.gpu * (1 + 1 / self._counter.gemms_per_weight),
                cpu=seconds.cpu * _RECOMPUTE_OVERHEAD,
                network=seconds.network * _RECOMPUTE_OVERHEAD,
            )
        if block.symbol != ATTENTION:
            return seconds
        flops = work.attention_flops * self._activations.tokens
        head_dim = attention_heads(self._job.shape, block.variant).key_dim
        attention = attention_seconds(flops, head_dim, self._gpu, is_recomputed=is_recomputed)
        return replace(seconds, gpu=seconds.gpu + attention)

    def _with_launches(self, work: Work, collectives: Sequence[Collective]) -> Work:
        seconds = sum(each.count for each in collectives) * self._assumptions.rates.collective_ms / 1000
        return replace(work, host={**work.host, "collectives": seconds})

    def _seconds(self, work: Work, collectives: Sequence[Collective]) -> _Seconds:
        rates = self._assumptions.rates
        gemm_seconds_per_token = work.products / (self._gpu.tflops * 1e12 * rates.efficiency)
        traffic_seconds_per_token = sum(work.traffic.values()) / (self._gpu.memory_bandwidth * 1e9)
        fixed_seconds = sum(each.count for each in collectives) * rates.collective_gpu_ms / 1000
        return _Seconds(
            gpu=(gemm_seconds_per_token + traffic_seconds_per_token) * self._activations.tokens + fixed_seconds,
            cpu=sum(work.host.values()),
            network=self._network_seconds(collectives),
        )

    def _network_seconds(self, collectives: Iterable[Collective]) -> float:
        if not self._assumptions.has_network:
            return sum(2 * each.count * each.tensor_bytes for each in collectives) / (self._gpu.memory_bandwidth * 1e9)
        return sum(each.seconds(self._gpu) for each in collectives)


def _count_recomputed_layers(model: ModelConfig, chunk_size: int) -> int:
    """Count the layers at the start of a chunk that full recompute runs twice."""
    if model.recompute_granularity != "full":
        return 0
    if model.recompute_method == "block":
        return model.recompute_num_layers or 0
    return chunk_size


def _exposed_share(config: Config) -> float:
    """Return the share of the data-parallel communication that no pass hides."""
    # Bridge turns the overlap on if the config has a `comm_overlap` section.
    is_overlapped = config.ddp.overlap_grad_reduce or config.comm_overlap
    return 0.5 if is_overlapped else 1
