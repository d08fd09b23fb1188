"""A softmax attention branch. Biases, QK norm, RoPE, the output gate and a post-norm are each optional.

The attention kernel is the backend's, and so are sliding windows and sinks.
"""

from functools import partial
from typing import cast

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk, ModelConfig
from megaplug_fast import upstream
from megaplug_fast.branches import short_attention
from megaplug_fast.branches.base import Branch, LayerInputs, Runner
from megaplug_fast.branches.modules import ProjectionBuilder, bias_of, norm_of
from megaplug_fast.branches.residual import ResidualConnection
from megaplug_fast.ops.attention_inputs import AttentionHeads, attention_inputs
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import norm_and_residual
from megaplug_fast.ops.output_gate import GateInput, gate_heads
from megaplug_fast.ops.projection import Output


class Attention(Branch):
    attribute = "self_attention"
    class_names = ("SelfAttention", "Gemma3SelfAttention")

    def __init__(self, layer: TransformerLayer, chunk: Chunk, builder: ProjectionBuilder) -> None:
        attention = layer.self_attention
        config = cast(ModelConfig, layer.config)
        self._attention = attention
        self._tp_group = chunk.pg_collection.tp
        self.norm = norm_of(attention.linear_qkv, config)
        self._linear_qkv = builder.linear(attention.linear_qkv, is_column_parallel=True)
        self._linear_proj = builder.linear(attention.linear_proj, is_column_parallel=False)
        self._qkv_bias = bias_of(attention.linear_qkv)
        self._connection = ResidualConnection(attention.linear_proj, config)

        tp_size = self._tp_group.size()
        query_groups = max(config.num_query_groups // tp_size, 1)
        queries_per_group = config.num_attention_heads // tp_size // query_groups
        self._heads = AttentionHeads(query_groups, queries_per_group, config.kv_channels, config.attention_output_gate)
        self._ranks_per_group = max(tp_size // config.num_query_groups, 1)
        self._fixed_form = short_attention.fixed_form(attention.core_attention, config.kv_channels)

        self.kernels = ["Triton norm"]
        if chunk.position_embedding_type in ("rope", "yarn"):
            self.kernels = ["Triton norms, rotation and gate" if self._heads.gated else "Triton norms and rotation"]
        self._qk_norms = None
        if config.qk_layernorm:
            self._qk_norms = (norm_of(attention.q_layernorm, config), norm_of(attention.k_layernorm, config))

    def __call__(self, x: Tensor, runner: Runner, use: Output) -> Tensor:
        qkv, gate, residual = self._before_core(x, runner.read(_cos_sin, *upstream.rope_of(self._attention)))
        context = runner.mix(self._core_attention, self._fixed_form, *qkv)
        del qkv
        if gate:
            context = gate_heads(context, *gate, self._heads.gate)
        return self._connection(partial(linear, context, self._linear_proj), residual, use)

    def _before_core(self, x: Tensor, cos_sin: Tensor | None) -> tuple[tuple[Tensor, ...], GateInput | None, Tensor]:
        """Return the query, key and value, what any output gate reads, and the residual."""
        normed, residual = norm_and_residual(x, self.norm)
        projected = linear(normed, self._linear_qkv)
        if self._qkv_bias is not None:
            projected += self._qkv_bias
        if self._ranks_per_group > 1:
            projected = self._gather_own_heads(projected)
        shared = SharedGradient(projected)
        qkv = attention_inputs(projected, shared, self._qk_norms, cos_sin, self._heads)
        return qkv, (projected.detach(), shared) if self._heads.gated else None, residual

    def _gather_own_heads(self, projected: Tensor) -> Tensor:
        """Return this rank's query heads and gates, followed by the key and the value of their query group.

        With more TP ranks than query groups, Megatron's shards of `linear_qkv` cut across heads. So all columns are
        gathered, and the ranks that share a query group each take a part of its query heads.
        """
        ranks_per_group = self._ranks_per_group
        group_index, rank_in_group = divmod(self._tp_group.rank(), ranks_per_group)
        num_groups = self._tp_group.size() // ranks_per_group
        group_columns = upstream.gather_columns(projected, self._tp_group).chunk(num_groups, dim=1)[group_index]
        query_width = self._heads.queries_per_group * self._heads.head_dim
        num_sections = 2 * ranks_per_group if self._heads.gated else ranks_per_group
        widths = [query_width] * num_sections + [2 * self._heads.head_dim]
        *queries_and_gates, key_and_value = group_columns.split(widths, dim=1)
        return torch.cat([*queries_and_gates[rank_in_group::ranks_per_group], key_and_value], dim=1)

    def _core_attention(self, inputs: LayerInputs, *qkv: Tensor) -> Tensor:
        """Turn the query, key and value, each [tokens, heads, head dim], into [tokens, heads * head dim]."""
        attention = self._attention
        packing = inputs.packed_seq_params
        sharing = inputs.batch.sharing
        if sharing:
            qkv = tuple(sharing.expand(*qkv))
        tokens = len(qkv[0])
        if packing is None:
            qkv = tuple(part.unflatten(0, (-1, inputs.batch.batch_size)) for part in qkv)
        context = attention.core_attention(
            *qkv, inputs.attention_mask, attn_mask_type=attention.attn_mask_type, packed_seq_params=packing
        ).reshape(tokens, -1)
        return sharing.compact(context)[0] if sharing else context


def _cos_sin(inputs: LayerInputs, which: int | None, scale: float) -> Tensor | None:
    if inputs.rotary_pos_emb is None:
        return None
    angles = inputs.rotary_pos_emb if which is None else inputs.rotary_pos_emb[which]
    return inputs.batch.cos_sin(angles, bool(inputs.packed_seq_params), scale)
