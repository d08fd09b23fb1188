"""A softmax attention layer, around the backend's kernel: with Qwen's gate, norms and rotation, or with none."""

from typing import cast

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk, ModelConfig
from megaplug_fast import upstream
from megaplug_fast.layers import modules
from megaplug_fast.layers.base import Call, FusedLayer
from megaplug_fast.ops.attention_inputs import Groups, attention_inputs
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import branch
from megaplug_fast.ops.output_gate import gate_heads


class Attention(FusedLayer):
    part, class_name = "self_attention", "SelfAttention"

    def __init__(self, layer: TransformerLayer, chunk: Chunk, read: modules.Projections) -> None:
        mixer, config, group = layer.self_attention, cast(ModelConfig, layer.config), chunk.pg_collection.tp
        self._mixer, self._group, self._gated = mixer, group, bool(config.attention_output_gate)
        self.norm = modules.norm(mixer.linear_qkv, config)
        self._first = read.linear(mixer.linear_qkv, column=True)
        self._second = read.linear(mixer.linear_proj, column=False)
        keys = max(config.num_query_groups // group.size(), 1)
        self._groups = Groups(keys, config.num_attention_heads // group.size() // keys, config.kv_channels)
        self._sharers = max(group.size() // config.num_query_groups, 1)
        self.kernels = ["Triton norms, rotation and gate" if self._gated else "Triton norm"]
        if self._gated:
            self._head_norms = modules.norm(mixer.q_layernorm, config), modules.norm(mixer.k_layernorm, config)

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        (normed, residual), groups = branch(x, self.norm), self._groups
        projected = linear(normed, self._first)
        if self._sharers > 1:
            projected = self._own_heads(projected)
        if self._gated:
            assert call.rotary_pos_emb is not None
            shared, cos_sin = (
                SharedGradient(projected),
                call.batch.cos_sin(call.rotary_pos_emb, bool(call.packed_seq_params)),
            )
            mixed = self._attend(attention_inputs(projected, shared, self._head_norms, cos_sin, groups), call)
            mixed = gate_heads(mixed, projected, shared, lambda whole: groups.split(whole)[1])
        else:
            split = projected.unflatten(1, (groups.keys, -1, groups.size)).split([groups.queries, 1, 1], dim=2)
            mixed = self._attend(tuple(part.flatten(1, 2).contiguous() for part in split), call)
        return linear(mixed, self._second, residual, call.use)

    def _own_heads(self, projected: Tensor) -> Tensor:
        """With more ranks than key heads, Core's shards cut across heads. Several ranks then share a key head."""
        group, mine = divmod(self._group.rank(), self._sharers)
        whole = upstream.all_columns(projected, self._group).chunk(self._group.size() // self._sharers, dim=1)[group]
        width = self._groups.queries * self._groups.size
        *queries, rest = whole.split([width] * (self._sharers * (1 + self._gated)) + [2 * self._groups.size], dim=1)
        return torch.cat([*queries[mine :: self._sharers], rest], dim=1)

    def _attend(self, parts: tuple[Tensor, ...], call: Call) -> Tensor:
        mixer, tokens, packing = self._mixer, len(parts[0]), call.packed_seq_params
        if packing is None:
            parts = tuple(part.unflatten(0, (-1, call.batch.width)) for part in parts)
        options = {"attn_mask_type": mixer.attn_mask_type, "packed_seq_params": packing}
        return mixer.core_attention(*parts, call.attention_mask, **options).reshape(tokens, -1)
