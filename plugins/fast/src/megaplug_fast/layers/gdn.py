"""A Gated DeltaNet layer, around the backend's gated delta rule."""

from typing import Protocol, runtime_checkable

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.layers import modules
from megaplug_fast.layers.base import Call, FusedLayer
from megaplug_fast.ops.delta_inputs import Heads, delta_inputs
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import branch
from megaplug_fast.ops.output_gate import gate_heads
from megaplug_fast.rows import multiprocessors

_PLAIN = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": False}


@runtime_checkable
class PackedDeltaRule(Protocol):
    """What a backend's `gated_delta_rule` may offer beyond the call that Core makes."""

    def packed(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, offsets: Tensor, on_host: Tensor
    ) -> Tensor:
        """The rule from a zero state in each segment, none of them empty. `on_host` is a copy of `offsets`.

        It may keep more for the backward pass than Core's call does.
        """


class Gdn(FusedLayer):
    part, class_name = "self_attention", "GatedDeltaNet"

    def __init__(self, layer: TransformerLayer, chunk: Chunk, read: modules.Projections) -> None:
        mixer, config, groups = layer.self_attention, layer.config, chunk.pg_collection
        self._mixer, self._context_group, self.kernels = mixer, groups.cp, ["Triton norms, convolution and gates"]
        self.norm, self._head_norm = modules.norm(mixer.in_proj, config), modules.norm(mixer.out_norm, config)
        self._first = read.linear(mixer.in_proj, column=True)
        self._second = read.linear(mixer.out_proj, column=False)
        ranks = groups.tp.size() * groups.cp.size()
        self._heads = Heads(mixer.num_key_heads // ranks, mixer.num_value_heads // ranks, mixer.key_head_dim)
        self._takes_packs = isinstance(mixer.gated_delta_rule, PackedDeltaRule)

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        (normed, residual), exchange = branch(x, self.norm), call.batch.exchange
        projected = linear(normed, self._first)
        if exchange:
            projected = exchange.to_heads(projected, self._mixer.in_proj_split_sections)
        shared = SharedGradient(projected)
        parts = delta_inputs(projected, shared, self._small_weights(), call.batch.row.positions, self._heads)
        gated = gate_heads(self._rule(parts, call), projected, shared, self._heads.gate, self._head_norm)
        return linear(exchange.to_tokens(gated) if exchange else gated, self._second, residual, call.use)

    def _small_weights(self) -> list[Tensor]:
        mixer, group = self._mixer, self._context_group
        if group.size() == 1:
            return [mixer.conv1d.weight, mixer.A_log, mixer.dt_bias]
        taps = upstream.context_cut(mixer.conv1d.weight, group, mixer.in_proj_split_sections[:3])
        return [taps, upstream.context_cut(mixer.A_log, group), upstream.context_cut(mixer.dt_bias, group)]

    def _rule(self, parts: tuple[Tensor, ...], call: Call) -> Tensor:
        rule, offsets = self._mixer.gated_delta_rule, None
        q, k, v, g, beta = (part.unflatten(0, (call.batch.width, -1)) for part in parts)
        if call.packed_seq_params is not None:
            # The rule takes a multiprocessor for each head and run.
            runs = call.batch.row.joined(multiprocessors(q.device) // self._heads.values)
            if self._takes_packs:
                return rule.packed(q, k, v, g, beta, runs.offsets, runs.host_offsets)
            offsets = runs.offsets
        return rule(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=offsets, **_PLAIN)[0]
