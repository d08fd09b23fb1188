"""A Mamba layer. Its convolution, scan and gated norm are the backend's, or with `fused_scan` this plugin's own."""

from weakref import WeakKeyDictionary

from megatron.core.ssm.mamba_layer import MambaLayer
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast.branches.base import Branch, LayerInputs, Runner, row_order
from megaplug_fast.branches.modules import ProjectionBuilder, norm_of
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.mamba import Mixer
from megaplug_fast.ops.norm import norm_and_residual
from megaplug_fast.ops.projection import Output

_FUSED_SCAN_USED: WeakKeyDictionary[Chunk, bool] = WeakKeyDictionary()
"""This has a key for each chunk on which `fused_scan` is installed. The value says whether a layer has used it."""


def install_scan(chunk: Chunk) -> None:
    _FUSED_SCAN_USED[chunk] = False


def has_fused_scan(chunk: Chunk) -> bool:
    return chunk in _FUSED_SCAN_USED


def scan_kernels(chunk: Chunk) -> list[str]:
    return ["Triton convolution, scan and gated norm"] if _FUSED_SCAN_USED[chunk] else []


class Mamba(Branch):
    attribute = "mixer"
    class_names = ("MambaMixer",)

    def __init__(self, layer: MambaLayer, chunk: Chunk, builder: ProjectionBuilder) -> None:
        mixer = layer.mixer
        self._mixer = mixer
        self.norm = norm_of(mixer.in_proj, layer.config)
        self.kernels = ["Triton norm"]
        self._in_proj = builder.linear(mixer.in_proj, is_column_parallel=True)
        self._out_proj = builder.linear(mixer.out_proj, is_column_parallel=False)
        self._fused_mixer: Mixer | None = None
        if has_fused_scan(chunk) and mixer.rmsnorm and not mixer.D_has_hdim and mixer.d_conv == 4:
            self._fused_mixer = Mixer(
                conv_weight=mixer.conv1d_weight,
                conv_bias=mixer.conv1d_bias,
                dt_bias=mixer.dt_bias,
                a_log=mixer.A_log,
                d_skip=mixer.D,
                norm_weight=mixer.norm.weight,
                eps=mixer.norm.eps,
                groups=mixer.ngroups_local_tp,
            )
            _FUSED_SCAN_USED[chunk] = True

    def __call__(self, x: Tensor, runner: Runner, use: Output) -> Tensor:
        projected, residual = self._before_scan(x)
        if self._fused_mixer:
            mixed = _fused_scan(self._fused_mixer, projected, runner)
        else:
            mixed = runner.eagerly(self._backend_scan, projected)
        return linear(mixed, self._out_proj, residual, use)

    def _before_scan(self, x: Tensor) -> tuple[Tensor, Tensor]:
        normed, residual = norm_and_residual(x, self.norm)
        return linear(normed, self._in_proj), residual

    def _backend_scan(self, inputs: LayerInputs, projected: Tensor) -> Tensor:
        packing = inputs.packed_seq_params
        all_tokens = self._mixer.cp.pre_conv_ssm(projected.unflatten(0, (-1, inputs.batch.batch_size)), packing)
        return self._mixer._ssm_training(all_tokens, packing).flatten(0, 1)


def _fused_scan(mixer: Mixer, projected: Tensor, runner: Runner) -> Tensor:
    positions, exchange = runner.read(row_order)
    if exchange is None:
        return mixer(projected, positions)
    # `fused_scan` needs CP 1, so this exchange only undoes the interleaving of the micro-batch's sequences.
    return exchange.to_tokens(mixer(exchange.to_heads(projected, [projected.size(1)]), positions))
