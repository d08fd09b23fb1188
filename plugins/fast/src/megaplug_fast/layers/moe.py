"""A layer of experts."""

from functools import partial
from typing import Any, cast

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk, ModelConfig
from megaplug_fast import upstream
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.layers import modules
from megaplug_fast.layers.base import Call, FusedLayer
from megaplug_fast.layers.dispatch import Trip, dispatch_for
from megaplug_fast.layers.router import CoreRouter, FusedRouter
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import branch
from megaplug_fast.ops.projection import Output, Projection
from megaplug_fast.ops.weights import Dense
from megaplug_fast.speedups.fused_experts import why_core_routes
from megaplug_fast.step import finalize


class Moe(FusedLayer):
    part, class_name = "mlp", "MoELayer"

    def __init__(self, layer: TransformerLayer, chunk: Chunk, read: modules.Projections) -> None:
        moe: Any = layer.mlp  # Core types its parts as protocols, which hide their weights
        config, self._group = cast(ModelConfig, layer.config), chunk.pg_collection.tp
        self._moe, self._gated, self.norm = (
            moe,
            upstream.is_swiglu(config),
            modules.norm(layer.pre_mlp_layernorm, config),
        )
        reason = why_core_routes(config)
        self._router = (CoreRouter if reason else FusedRouter)(moe.router)
        routing = f"Core's router, for {reason}" if reason else "Triton router"
        self.kernels = ["Triton norm, grouped products and activation", routing]
        self._layers = [read.experts(each) for each in (moe.experts.linear_fc1, moe.experts.linear_fc2)]
        finalize.shorten(chunk)
        self._dispatch, self._always, self._gate = dispatch_for(moe), None, None
        if moe.use_shared_expert:
            self._always = read.feed_forward(moe.shared_experts)
            if moe.shared_experts.use_shared_expert_gate:
                self._gate = Projection(Dense(moe.shared_experts.gate_weight))

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        normed, residual = branch(x, self.norm)
        padding = None if call.padding_mask is None else call.padding_mask.t().bool()
        choice = self._router(normed, call.batch, padding, call.packed_seq_params)
        shared = partial(self._shared, normed, residual, call.use)
        return self._dispatch(normed, choice, Trip(self._moe, self._experts, shared, call))

    def _experts(self, schedule: Schedule, fan: int) -> FeedForward:
        first, second = self._layers
        return FeedForward(first(schedule, (fan, 1)), second(schedule, (1, fan)), self._gated)

    def _shared(self, normed: Tensor, residual: Tensor, use: Output) -> Tensor:
        if self._always is None:
            return residual
        opened = self._gate and linear(normed, self._gate).flatten().float().sigmoid()
        # Core trains experts with tensor parallelism only by sequence.
        if opened is not None and self._group.size() > 1:
            opened = upstream.whole_sequence(opened, self._group)
        return self._always(normed, opened, residual, use)
