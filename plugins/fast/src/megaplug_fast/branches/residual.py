"""Add a branch's last linear layer to the residual: directly, with a bias, or through a post-norm."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.branches.modules import bias_of, norm_of
from megaplug_fast.ops.norm import post_norm
from megaplug_fast.ops.projection import Output


class ResidualConnection:
    def __init__(self, last_linear: Any, config: TransformerConfig) -> None:
        self._bias = bias_of(last_linear)
        norm_module = upstream.post_norm_of(last_linear)
        self._post_norm = None if norm_module is None else norm_of(norm_module, config)
        self.has_post_norm = norm_module is not None

    def __call__(self, compute: Callable[[Tensor | None, Output], Tensor], residual: Tensor, use: Output) -> Tensor:
        """`compute` runs the linear layer without its bias, and adds the result to the tensor that it is given."""
        if self._post_norm:
            # The norm's backward pass reads the GEMM's result, so even a recomputation makes it.
            return post_norm(compute(None, Output.NEW), residual, self._post_norm)
        if self._bias is not None:
            residual = residual + self._bias
        return compute(residual, use)
