"""A Gated DeltaNet layer around the backend's gated delta rule."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.branches.base import Branch, FixedForm, LayerInputs, Runner, row_order
from megaplug_fast.branches.modules import ProjectionBuilder, norm_of
from megaplug_fast.ops.delta_inputs import GdnHeads, delta_inputs
from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import norm_and_residual
from megaplug_fast.ops.output_gate import GateInput, gate_heads
from megaplug_fast.ops.projection import Output
from megaplug_fast.ops.sharing import Sharing
from megaplug_fast.rows import SCAN_CHUNK, Chunks, sm_count

_RULE_OPTIONS = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": False}


@runtime_checkable
class PackedDeltaRule(Protocol):
    """What a backend's `gated_delta_rule` may offer, beside the call that Megatron makes."""

    @property
    def takes_chunks(self) -> bool:
        """Say whether `in_chunks` runs on this machine."""

    def in_chunks(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks, /) -> Tensor:
        """Do what `packed` does, without reading any value on the CPU. A CUDA graph may capture it."""

    def packed(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, cpu_cu_seqlens: Tensor, /
    ) -> Tensor:
        """Run the rule from a zero state in each segment of `cu_seqlens`. No segment is empty.

        It may save more for the backward pass than Megatron's call does.
        """


@dataclass(frozen=True)
class _DescribeChunks:
    segments: int

    def __call__(self, inputs: LayerInputs, captured: Chunks | None) -> Chunks | None:
        row = inputs.batch.row
        # For an empty segment, a kernel may load the chunk before it.
        if inputs.packed_seq_params is None or not row.is_short or row.tokens < SCAN_CHUNK:
            return None
        return row.coalesced(self.segments).chunks(self.segments)


def _sharing(inputs: LayerInputs) -> Sharing | None:
    return inputs.batch.sharing


class Gdn(Branch):
    attribute = "self_attention"
    class_names = ("GatedDeltaNet",)

    def __init__(self, layer: TransformerLayer, chunk: Chunk, builder: ProjectionBuilder) -> None:
        gdn = layer.self_attention
        self._gdn = gdn
        self._cp_group = chunk.pg_collection.cp
        self.kernels = ["Triton norms, convolution and gates"]
        self.norm = norm_of(gdn.in_proj, layer.config)
        self._out_norm = norm_of(gdn.out_norm, layer.config)
        self._in_proj = builder.linear(gdn.in_proj, is_column_parallel=True)
        self._out_proj = builder.linear(gdn.out_proj, is_column_parallel=False)
        # Between the two projections, context parallelism shards the heads too.
        shards = chunk.pg_collection.tp.size() * self._cp_group.size()
        self._heads = GdnHeads(gdn.num_key_heads // shards, gdn.num_value_heads // shards, gdn.key_head_dim)
        # The rule occupies one SM for each head and segment, so short samples are joined until all fit at once.
        # `delta_inputs` keeps them apart, by a decay that erases the state at each sample's first token.
        self._segments = sm_count(gdn.A_log.device) // self._heads.value_heads
        self._has_packed_rule = isinstance(gdn.gated_delta_rule, PackedDeltaRule)
        self._fixed_form = None
        if self._has_packed_rule and self._segments and gdn.gated_delta_rule.takes_chunks:
            self._fixed_form = FixedForm(_DescribeChunks(self._segments), self._rule_in_chunks)

    def __call__(self, x: Tensor, runner: Runner, use: Output) -> Tensor:
        positions, exchange = runner.read(row_order)
        sharing = runner.read(_sharing)
        rule_inputs, gate, residual = self._before_rule(x, positions, exchange, sharing)
        mixed = runner.mix(self._delta_rule, self._fixed_form, *rule_inputs)
        del rule_inputs
        gated = gate_heads(mixed, *gate, self._heads.gate, self._out_norm)
        if sharing:
            (gated,) = sharing.compact(gated)
        return linear(exchange.to_tokens(gated) if exchange else gated, self._out_proj, residual, use)

    def _before_rule(
        self, x: Tensor, positions: Tensor, exchange: Exchange | None, sharing: Sharing | None
    ) -> tuple[tuple[Tensor, ...], GateInput, Tensor]:
        """Return the rule's inputs, what the output gate reads, and the residual."""
        normed, residual = norm_and_residual(x, self.norm)
        projected = linear(normed, self._in_proj)
        if exchange:
            projected = exchange.to_heads(projected, self._gdn.in_proj_split_sections)
        if sharing:
            (projected,) = sharing.expand(projected)
        shared = SharedGradient(projected)
        inputs = delta_inputs(projected, shared, self._local_parameters(), positions, self._heads)
        return inputs, (projected.detach(), shared), residual

    def _local_parameters(self) -> list[Tensor]:
        """Return the convolution's weight, A_log and dt_bias for this CP rank's heads."""
        gdn = self._gdn
        cp_group = self._cp_group
        if cp_group.size() == 1:
            return [gdn.conv1d.weight, gdn.A_log, gdn.dt_bias]
        return [
            upstream.cp_shard(gdn.conv1d.weight, cp_group, gdn.in_proj_split_sections[:3]),
            upstream.cp_shard(gdn.A_log, cp_group),
            upstream.cp_shard(gdn.dt_bias, cp_group),
        ]

    def _rule_in_chunks(self, chunks: Chunks, *rule_inputs: Tensor) -> Tensor:
        return self._gdn.gated_delta_rule.in_chunks(*(each[None] for each in rule_inputs), chunks)

    def _delta_rule(self, inputs: LayerInputs, *rule_inputs: Tensor) -> Tensor:
        rule = self._gdn.gated_delta_rule
        q, k, v, g, beta = (each.unflatten(0, (inputs.batch.batch_size, -1)) for each in rule_inputs)
        cu_seqlens = None
        if inputs.packed_seq_params is not None:
            segments = inputs.batch.row.coalesced(self._segments)
            if self._has_packed_rule:
                return rule.packed(q, k, v, g, beta, segments.cu_seqlens, segments.cpu_cu_seqlens)
            cu_seqlens = segments.cu_seqlens
        return rule(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=cu_seqlens, **_RULE_OPTIONS)[0]
