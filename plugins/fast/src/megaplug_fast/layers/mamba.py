"""A Mamba layer, around the backend's convolution, scan and norm."""

from typing import Any

from torch import Tensor

from megaplug_fast.layers import modules
from megaplug_fast.layers.base import Call, FusedLayer
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.norm import branch


class Mamba(FusedLayer):
    part, class_name = "mixer", "MambaMixer"

    def __init__(self, layer: Any, chunk: Any) -> None:
        mixer, config, group = layer.mixer, layer.config, chunk.pg_collection.tp
        self._mixer, self.norm, self.kernels = mixer, modules.norm(mixer.in_proj, config), ["Triton norm"]
        self._first = modules.projection(mixer.in_proj, config, group, column=True)
        self._second = modules.projection(mixer.out_proj, config, group, column=False)

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        (normed, residual), packing = branch(x, self.norm), call.packed_seq_params
        projected = linear(normed, self._first).unflatten(0, (-1, call.batch.width))
        mixed = self._mixer._ssm_training(self._mixer.cp.pre_conv_ssm(projected, packing), packing)
        return linear(mixed.flatten(0, 1), self._second, residual, call.use)
