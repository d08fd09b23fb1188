"""Compile the kernels between the two projections of GDN, attention and Mamba."""

from typing import Any

from torch import Tensor

from megaplug_fast.ops.attention_inputs import AttentionHeads, attention_inputs
from megaplug_fast.ops.banded_attention import banded_attention
from megaplug_fast.ops.delta_inputs import GdnHeads, delta_inputs
from megaplug_fast.ops.gradients import SharedGradient
from megaplug_fast.ops.mamba import Mixer
from megaplug_fast.ops.output_gate import gate_heads
from megaplug_fast.precompile.dummies import TOKENS, Dummies, run_train_and_eval

_CONV_WIDTH = 4


def gdn(setting: dict[str, Any], key_heads: int, value_heads: int, head_dim: int) -> None:
    dummies = Dummies(**setting)
    heads = GdnHeads(key_heads, value_heads, head_dim)
    conv_channels = (2 * key_heads + value_heads) * head_dim
    weights = [dummies.weight(conv_channels, 1, _CONV_WIDTH), dummies.weight(value_heads), dummies.weight(value_heads)]

    def forward() -> Tensor:
        projected = dummies.activations(conv_channels + value_heads * head_dim + 2 * value_heads)
        shared = SharedGradient(projected)
        # The value stands in for the delta rule's output, which has the same shape.
        _, _, value, _, _ = delta_inputs(projected, shared, weights, dummies.row().positions, heads)
        return gate_heads(value, projected, shared, heads.gate, dummies.norm(head_dim))

    run_train_and_eval(forward)


def attention(
    setting: dict[str, Any], query_groups: int, queries_per_group: int, head_dim: int, gated: bool, qk_norm: bool,
    rotary_pairs: int,
) -> None:  # fmt: skip
    dummies = Dummies(**setting)
    heads = AttentionHeads(query_groups, queries_per_group, head_dim, gated)
    norms = (dummies.norm(head_dim), dummies.norm(head_dim)) if qk_norm else None
    cos_sin = dummies.zeros(TOKENS, 2, rotary_pairs, dtype="float32") if rotary_pairs else None
    heads_per_group = (2 if gated else 1) * queries_per_group + 2

    def forward() -> Tensor:
        projected = dummies.activations(query_groups * heads_per_group * head_dim)
        shared = SharedGradient(projected)
        # The query stands in for attention's output, which has the same shape.
        query, _, _ = attention_inputs(projected, shared, norms, cos_sin, heads)
        return gate_heads(query, projected, shared, heads.gate) if gated else query

    run_train_and_eval(forward)


def short_attention(setting: dict[str, Any], heads: int, kv_heads: int, head_dim: int, has_sinks: bool) -> None:
    dummies = Dummies(**setting)
    query, key, value = (dummies.activations(count, head_dim) for count in (heads, kv_heads, kv_heads))
    sinks = dummies.zeros(heads) if has_sinks else None
    run_train_and_eval(lambda: banded_attention(query, key, value, sinks, dummies.row().bands(None), None))


def mamba(setting: dict[str, Any], heads: int, head_dim: int, groups: int, state_dim: int) -> None:
    dummies = Dummies(**setting)
    inner_width = heads * head_dim
    conv_channels = inner_width + 2 * groups * state_dim
    mixer = Mixer(
        conv_weight=dummies.weight(conv_channels, 1, _CONV_WIDTH),
        conv_bias=dummies.weight(conv_channels),
        dt_bias=dummies.weight(heads),
        a_log=dummies.weight(heads),
        d_skip=dummies.weight(heads),
        norm_weight=dummies.weight(inner_width),
        eps=1e-6,
        groups=groups,
    )
    positions = dummies.row().positions
    projected_width = inner_width + conv_channels + heads
    run_train_and_eval(lambda: mixer(dummies.activations(projected_width), positions))
