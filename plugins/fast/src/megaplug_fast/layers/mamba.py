"""A Mamba layer: around the backend's convolution, scan and norm, or with `fused_scan` around this plugin's own."""

from typing import Any
from weakref import WeakKeyDictionary

from megatron.core.ssm.mamba_layer import MambaLayer
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast.layers import modules
from megaplug_fast.layers.base import Call, FusedLayer
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.mamba import Mixer
from megaplug_fast.ops.norm import branch
from megaplug_fast.rows import multiprocessors

_SCANS_RAN: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
"""For each chunk that has `fused_scan`, whether a layer took it."""


def offer_scan(chunk: Chunk) -> None:
    _SCANS_RAN[chunk] = False


def scan_kernels(chunk: Chunk) -> list[str]:
    return ["Triton convolution, scan and gated norm"] * _SCANS_RAN[chunk]


class Mamba(FusedLayer):
    part, class_name = "mixer", "MambaMixer"

    def __init__(self, layer: MambaLayer, chunk: Chunk, read: modules.Projections) -> None:
        mixer, config = layer.mixer, layer.config
        self._mixer, self.norm, self.kernels = mixer, modules.norm(mixer.in_proj, config), ["Triton norm"]
        self._first = read.linear(mixer.in_proj, column=True)
        self._second = read.linear(mixer.out_proj, column=False)
        self._own: Mixer | None = None
        if chunk in _SCANS_RAN and mixer.rmsnorm and not mixer.D_has_hdim and mixer.d_conv == 4:
            small = (mixer.conv1d_weight, mixer.conv1d_bias, mixer.dt_bias, mixer.A_log, mixer.D)
            self._own, _SCANS_RAN[chunk] = (
                Mixer(*small, mixer.norm.weight, mixer.norm.eps, mixer.ngroups_local_tp),
                True,
            )

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        normed, residual = branch(x, self.norm)
        projected = linear(normed, self._first)
        mixed = _mix(self._own, projected, call) if self._own else self._by_backend(projected, call)
        return linear(mixed, self._second, residual, call.use)

    def _by_backend(self, projected: Tensor, call: Call) -> Tensor:
        whole = self._mixer.cp.pre_conv_ssm(projected.unflatten(0, (-1, call.batch.width)), call.packed_seq_params)
        return self._mixer._ssm_training(whole, call.packed_seq_params).flatten(0, 1)


def _mix(mixer: Mixer, projected: Tensor, call: Call) -> Tensor:
    row, exchange = call.batch.row, call.batch.exchange
    runs = row.joined(4 * multiprocessors(projected.device) // len(mixer.skip)).offsets  # a program a head and run
    if exchange is None:
        return mixer(projected, row.positions, runs)
    return exchange.to_tokens(mixer(exchange.to_heads(projected, [projected.size(1)]), row.positions, runs))
