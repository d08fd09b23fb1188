"""Each kind of layer from its input to its output, both [tokens, hidden size]. The input may be overwritten."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.kernels.activation import activate
from megaplug_fast.kernels.attention_inputs import Groups, attention_inputs
from megaplug_fast.kernels.delta_inputs import Heads, delta_inputs
from megaplug_fast.kernels.gradients import Projection
from megaplug_fast.kernels.grouped import grouped_linear
from megaplug_fast.kernels.linear import linear
from megaplug_fast.kernels.norm import branch
from megaplug_fast.kernels.output_gate import gate_heads
from megaplug_fast.kernels.routing import Route, collect, spread
from megaplug_fast.rows import row_of

_RULE_INPUTS = ("q", "k", "v", "g", "beta")


def _norm_settings(config: Any) -> tuple[float, bool]:
    return config.layernorm_epsilon, config.layernorm_zero_centered_gamma


def _project(x: Tensor, module: Any, config: Any) -> tuple[Tensor, Tensor]:
    """The output of a norm-and-linear module, and the residual."""
    normed, residual = branch(x, module.layer_norm_weight, *_norm_settings(config))
    return linear(normed, module.weight), residual


def mlp(layer: Any, x: Tensor, inputs: dict[str, Any]) -> Tensor:
    """As the model's last layer, it leaves out the tokens that `fused_loss` will not read."""
    last, rows = getattr(inputs["packed_seq_params"], "supervised", (None, ()))
    if last is layer and len(rows):
        return torch.zeros_like(x).index_copy_(0, rows, _mlp(layer, x.index_select(0, rows)))
    return _mlp(layer, x)


def _mlp(layer: Any, x: Tensor) -> Tensor:
    first, second = layer.mlp.linear_fc1, layer.mlp.linear_fc2
    if products := getattr(layer, "fused_products", None):
        normed, residual = branch(x, first.layer_norm_weight, *_norm_settings(layer.config))
        return products.swiglu(normed, first.weight, second.weight, residual)
    projected, residual = _project(x, first, layer.config)
    return linear(activate(projected, upstream.is_swiglu(layer.config)), second.weight, residual)


def gdn(layer: Any, x: Tensor, inputs: dict[str, Any]) -> Tensor:
    mixer, row = layer.self_attention, row_of(inputs["packed_seq_params"], x)
    heads = Heads(mixer.num_key_heads, mixer.num_value_heads, mixer.key_head_dim)
    projected, residual = _project(x, mixer.in_proj, layer.config)
    shared, weights = Projection(projected), (mixer.conv1d.weight, mixer.A_log, mixer.dt_bias)
    parts = delta_inputs(projected, shared, weights, row.positions, heads)
    runs = row.joined(_multiprocessors(x.device) // heads.values)  # the rule takes a multiprocessor a head and run
    arguments: dict[str, Any] = {name: part[None] for name, part in zip(_RULE_INPUTS, parts, strict=True)}
    offers = {"cu_seqlens_cpu": runs.host_offsets, "keep_states": True}  # the first is FLA's name
    arguments |= {name: offer for name, offer in offers.items() if name in _parameters(mixer.gated_delta_rule)}
    plain = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": False}
    mixed, _ = mixer.gated_delta_rule(**arguments, **plain, cu_seqlens=runs.offsets)
    norm = (mixer.out_norm.weight, *_norm_settings(layer.config))
    gated = gate_heads(mixed, projected, shared, lambda whole: heads.split(whole)[1][:, None], norm)
    return linear(gated, mixer.out_proj.weight, residual)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16


@cache
def _parameters(rule: Any) -> set[str]:
    return set(inspect.signature(rule).parameters)


def attention(layer: Any, x: Tensor, inputs: dict[str, Any]) -> Tensor:
    mixer, config, packing = layer.self_attention, layer.config, inputs["packed_seq_params"]
    groups = Groups(config.num_query_groups, config.num_attention_heads // config.num_query_groups, config.kv_channels)
    projected, residual = _project(x, mixer.linear_qkv, config)
    shared = Projection(projected)
    if config.attention_output_gate:
        norms = (mixer.q_layernorm.weight, mixer.k_layernorm.weight, *_norm_settings(config))
        parts = attention_inputs(projected, shared, norms, row_of(packing, x).turns(inputs["rotary_pos_emb"]), groups)
    else:
        split = projected.unflatten(1, (groups.keys, -1, groups.size)).split([groups.queries, 1, 1], dim=2)
        parts = tuple(part.flatten(1, 2).contiguous() for part in split)
    mixed = mixer.core_attention(*parts, None, attn_mask_type=mixer.attn_mask_type, packed_seq_params=packing)
    if config.attention_output_gate:
        mixed = gate_heads(mixed, projected, shared, lambda whole: groups.split(whole)[1])
    return linear(mixed.flatten(1), mixer.linear_proj.weight, residual)


def mamba(layer: Any, x: Tensor, inputs: dict[str, Any]) -> Tensor:
    mixer = layer.mixer
    projected, residual = _project(x, mixer.in_proj, layer.config)
    mixed = mixer._ssm_training(projected[None], inputs["packed_seq_params"], batch_first=True)
    return linear(mixed.flatten(0, 1), mixer.out_proj.weight, residual)


def experts(layer: Any, x: Tensor, inputs: dict[str, Any]) -> Tensor:
    moe, config, gated = layer.mlp, layer.config, upstream.is_swiglu(layer.config)
    normed, residual = branch(x, layer.pre_mlp_layernorm.weight, *_norm_settings(config))
    if moe.use_shared_expert:
        always, opened = moe.shared_experts, None
        if always.use_shared_expert_gate:
            opened = linear(normed, always.gate_weight).flatten().float().sigmoid()
        inner = activate(linear(normed, always.linear_fc1.weight), gated, opened)
        residual = linear(inner, always.linear_fc2.weight, residual)
    padding = inputs.get("padding_mask")
    padding = None if padding is None else padding.transpose(0, 1).bool()
    chances, chosen = moe.router(normed[:, None], padding, packed_seq_params=inputs["packed_seq_params"])
    route = Route.plan(chances, chosen, config.moe_router_topk)
    first, second = (
        [getattr(module, f"weight{index}") for index in range(config.num_moe_experts)]
        for module in (moe.experts.linear_fc1, moe.experts.linear_fc2)
    )
    inner = activate(grouped_linear(spread(normed, route), first, route), gated, route.weights)
    return collect(grouped_linear(inner, second, route), route, residual)
