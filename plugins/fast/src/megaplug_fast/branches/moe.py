"""An MoE branch: the router, the routed experts, and the shared expert if there is one."""

from typing import Any, cast

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk, ModelConfig
from megaplug_fast import upstream
from megaplug_fast.branches.base import Branch, LayerInputs, Runner
from megaplug_fast.branches.dispatch import DispatchContext, LatentProjections, choose_dispatch, without_dispatcher
from megaplug_fast.branches.modules import ProjectionBuilder, expert_biases, norm_of
from megaplug_fast.branches.router import FusedRouter, MegatronRouter
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import norm_and_residual
from megaplug_fast.ops.projection import Output, Projection
from megaplug_fast.ops.routing import Routing
from megaplug_fast.ops.weights import Dense
from megaplug_fast.speedups.fused_experts import unsupported_router_setting
from megaplug_fast.speedups.tiles import TILE_TOKENS
from megaplug_fast.step import finalize
from megaplug_fast.token_layout import Sequences


class Moe(Branch):
    attribute = "mlp"
    class_names = ("MoELayer",)

    def __init__(self, layer: TransformerLayer, chunk: Chunk, builder: ProjectionBuilder) -> None:
        # Megatron types the layer's parts as protocols, which hide their weights.
        moe: Any = layer.mlp
        config = cast(ModelConfig, layer.config)
        self._moe = moe
        self._tp_group = chunk.pg_collection.tp
        self._activation = builder.activation
        self._has_biases = config.add_bias_linear
        self.norm = norm_of(layer.pre_mlp_layernorm, config)

        unsupported = unsupported_router_setting(config)
        self._has_core_router = bool(unsupported)
        self.router = MegatronRouter(moe.router) if unsupported else FusedRouter(moe.router)
        router_kernel = f"Core's router, for {unsupported}" if unsupported else "Triton router"
        self.kernels = ["Triton norm, grouped products and activation", router_kernel]

        self._make_fc1 = builder.experts(moe.experts.linear_fc1)
        self._make_fc2 = builder.experts(moe.experts.linear_fc2)
        # A bias, an adapter and an FP8 scale are each computed over all rows at once.
        has_adapter = any(upstream.unwrap_adapter(each)[1] for each in (moe.experts.linear_fc1, moe.experts.linear_fc2))
        self._skips_spare_rows = not (self._has_biases or has_adapter or upstream.fp8_is_on())
        finalize.cache_searches(chunk)
        self._dispatch = choose_dispatch(moe)

        self._latent = None
        if config.moe_latent_size:
            down, up = map(builder.replicated_linear, (moe.fc1_latent_proj, moe.fc2_latent_proj))
            self._latent = LatentProjections(down, up)

        self._shared_expert: FeedForward | None = None
        self._shared_expert_gate: Projection | None = None
        if moe.use_shared_expert:
            self._shared_expert = builder.feed_forward(moe.shared_experts)
            if moe.shared_experts.use_shared_expert_gate:
                self._shared_expert_gate = Projection(Dense(moe.shared_experts.gate_weight))

    def __call__(self, x: Tensor, runner: Runner, use: Output) -> Tensor:
        normed, residual = norm_and_residual(x, self.norm)
        if self._has_core_router:
            # Core's router may wait for the GPU.
            routing = runner.eagerly(self._route_with_core, normed)
        else:
            routing = self.router(normed, *runner.read(_sequences_and_padding), None)
        if self._dispatch:
            return self._dispatch(normed, residual, routing, self._context(use), runner)
        if len(normed) <= TILE_TOKENS:
            return without_dispatcher(normed, residual, routing, self._context(use))
        # The router has seen all the tokens at once, so its auxiliary loss and its counts do not depend on the tiles.
        tiles = zip(normed.split(TILE_TOKENS), residual.split(TILE_TOKENS), routing.split(TILE_TOKENS), strict=True)
        return torch.cat([without_dispatcher(*tile, self._context(use.for_a_tile)) for tile in tiles])

    def _route_with_core(self, inputs: LayerInputs, normed: Tensor) -> Routing:
        return self.router(normed, *_sequences_and_padding(inputs), inputs.packed_seq_params)

    def _context(self, use: Output) -> DispatchContext:
        return DispatchContext(
            self._moe, self._experts, self._add_shared_expert, self._latent, self._skips_spare_rows, use
        )

    def _experts(
        self, schedule: Schedule, top_k: int, x: Tensor, probs: Tensor, residual: Tensor | None, use: Output
    ) -> Tensor:
        """Run this rank's experts on the dispatched tokens, and add their weighted outputs to `residual`, if any."""
        experts = self._moe.experts
        fc1_biases = None
        if self._has_biases:
            fc1_biases = expert_biases(experts.linear_fc1)
            # Each row gets its expert's second bias times its probability. All those terms are one small GEMM.
            weights = (schedule.one_hot(probs.dtype) * probs[:, None]).unflatten(0, (-1, top_k)).sum(1).to(x.dtype)
            bias_terms = weights @ expert_biases(experts.linear_fc2)
            residual = bias_terms if residual is None else residual + bias_terms
        fc1 = self._make_fc1(schedule, (top_k, 1))
        fc2 = self._make_fc2(schedule, (1, top_k))
        return FeedForward(fc1, fc2, self._activation, fc1_biases)(x, probs, residual, use)

    def _add_shared_expert(self, normed: Tensor, residual: Tensor, use: Output) -> Tensor:
        if self._shared_expert is None:
            return residual
        gate = None
        if self._shared_expert_gate:
            gate = linear(normed, self._shared_expert_gate).flatten().float().sigmoid()
            # Megatron trains an MoE under TP only with sequence parallelism, so the shared expert gathers all tokens.
            if self._tp_group.size() > 1:
                gate = upstream.gather_sequence(gate, self._tp_group)
        return self._shared_expert(normed, gate, residual, use)


def _sequences_and_padding(inputs: LayerInputs) -> tuple[Sequences, Tensor | None]:
    # The mask comes as [batch, sequence], and the tokens as [sequence, batch].
    return inputs.batch.sequences, None if inputs.padding_mask is None else inputs.padding_mask.t().bool()
