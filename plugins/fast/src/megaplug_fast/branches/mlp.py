"""A dense MLP branch."""

from functools import partial
from typing import cast

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast.activations import SWIGLU
from megaplug_fast.branches import gemms
from megaplug_fast.branches.base import Branch, LayerInputs, Runner
from megaplug_fast.branches.modules import ProjectionBuilder, norm_of
from megaplug_fast.branches.residual import ResidualConnection
from megaplug_fast.ops.norm import norm_and_residual
from megaplug_fast.ops.projection import Output
from megaplug_fast.speedups.tiles import TILE_TOKENS


class Mlp(Branch):
    attribute = "mlp"
    class_names = ("MLP",)

    def __init__(self, layer: TransformerLayer, chunk: Chunk, builder: ProjectionBuilder) -> None:
        mlp = cast(MLP, layer.mlp)
        self._chunk = chunk
        self._is_last = chunk.post_process and layer in chunk.decoder.layers[-1:]
        self.norm = norm_of(mlp.linear_fc1, layer.config)
        self._block = builder.feed_forward(mlp)
        self._connection = ResidualConnection(mlp.linear_fc2, layer.config)
        fc1, fc2, function, fc1_bias = self._block
        is_plain_swiglu = function == SWIGLU and fc1_bias is None and not self._connection.has_post_norm
        has_one_precision = fc1.weights.is_fp8 == fc2.weights.is_fp8
        self._suits_quack = is_plain_swiglu and has_one_precision and not (fc1.adapter or fc2.adapter)

    @property
    def _quack(self) -> gemms.QuackGemms | None:
        return gemms.installed_on(self._chunk) if self._suits_quack else None

    @property
    def kernels(self) -> list[str]:  # type: ignore[override]
        return ["Triton norm" if self._quack else "Triton norm and activation"]

    def __call__(self, x: Tensor, runner: Runner, use: Output) -> Tensor:
        return runner.eagerly(self._as_last_layer, x, use) if self._is_last else self._in_tiles(x, use)

    def _as_last_layer(self, inputs: LayerInputs, x: Tensor, use: Output) -> Tensor:
        """Compute only the supervised tokens, if `fused_loss` says that it reads no others."""
        rows = inputs.batch.supervised
        if rows is None or not len(rows):
            return self._in_tiles(x, use)
        return torch.zeros_like(x).index_copy_(0, rows, self._in_tiles(x.index_select(0, rows), use))

    def _in_tiles(self, x: Tensor, use: Output) -> Tensor:
        if len(x) <= TILE_TOKENS:
            return self._forward(x, use)
        return torch.cat([self._forward(tile, use.for_a_tile) for tile in x.split(TILE_TOKENS)])

    def _forward(self, x: Tensor, use: Output) -> Tensor:
        normed, residual = norm_and_residual(x, self.norm)
        if quack := self._quack:
            return quack.swiglu(self._block, normed, residual, use)
        return self._connection(partial(self._block.__call__, normed, None), residual, use)
