"""Everything in this plugin that reaches into Bridge's or Core's internals."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk, Seam, require_seams
from megaplug_nemotron.mamba.reference import GroupNorm

_MIXER = "megatron.core.ssm.mamba_mixer"

SEAMS = (
    Seam(f"{_MIXER}:MambaMixer._ssm_training", "the call to a layer's convolution and scan"),
    Seam(f"{_MIXER}:TritonMambaSplitConv1dScan", "running mamba-ssm's kernels"),
    Seam(f"{_MIXER}:HAVE_MAMBA_SSM", "building Mamba layers without mamba-ssm"),
    Seam(f"{_MIXER}:ExtendedRMSNorm", "replacing the norm, which has no slot"),
    Seam(f"{_MIXER}:_check_mamba_sequence_packing_support", "packed rows without mamba-ssm"),
    Seam("megatron.core.ssm.packed_seq_helpers:get_cu_seqlens", "reading the pack boundaries"),
    Seam("megatron.core.transformer.utils:make_sharded_tensors_for_checkpoint", "saving the reference norm"),
)

type Scan = Callable[..., Tensor]
"""Takes the arguments of `mamba.reference.mix`, less the head and chunk sizes."""


def check() -> None:
    require_seams("megaplug-nemotron", SEAMS)


def mamba_layers(chunk: Chunk) -> list[Any]:
    from megatron.core.ssm.mamba_mixer import MambaMixer

    return [module for module in chunk.modules() if isinstance(module, MambaMixer)]


def build_without_mamba_ssm() -> None:
    """Core refuses to build the layer, and to pack rows, without packages that the reference never calls."""
    from megatron.core.ssm import mamba_mixer

    mamba_mixer._check_mamba_sequence_packing_support = lambda for_inference_not_training: (True, None)
    if not mamba_mixer.HAVE_MAMBA_SSM:
        mamba_mixer.HAVE_MAMBA_SSM, mamba_mixer.ExtendedRMSNorm = True, ShardedNorm


class ShardedNorm(GroupNorm):
    """The reference norm, built and saved as Core's is."""

    tp_group: ProcessGroup

    def __init__(self, width: int, *, eps: float, group_size: int, norm_before_gate: bool, **placement: Any) -> None:
        # The layer gates before it calls the norm, so `norm_before_gate` has nothing to act on.
        super().__init__(torch.nn.Parameter(torch.ones(width, **placement)), group_size, eps)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        split_axes = {"weight": 0}
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight}, prefix, split_axes, sharded_offsets, **groups
        )


def use_reference_norm(layer: Any) -> None:
    """The weight is carried over as an object, since Core marks its sharding on it."""
    stock = layer.norm
    layer.norm = ShardedNorm(0, eps=stock.eps, group_size=stock.group_size, norm_before_gate=False)
    layer.norm.weight, layer.norm.tp_group = stock.weight, stock.tp_group


def stock_scan(layer: Any) -> Scan:
    """mamba-ssm's fused convolution and scan, as Core calls it."""
    kernel = layer.split_conv1d_scan

    def scan(*tensors: Tensor, groups: int, samples: Tensor | None) -> Tensor:
        return kernel(*tensors, ngroups=groups, seq_idx=samples)

    return scan


class ScanSlot(torch.nn.Module):
    """Stands in a layer's `split_conv1d_scan`, and passes `scan` each token's sample number."""

    def __init__(self, scan: Scan, kernels: tuple[str, ...]) -> None:
        super().__init__()
        self.scan, self.kernels, self.ran = scan, kernels, False

    def forward(
        self, projected: Tensor, *weights: Tensor, D: Tensor, ngroups: int, seq_idx: Any, packed_seq_params: Any
    ) -> Tensor:
        from megatron.core.ssm.packed_seq_helpers import get_cu_seqlens

        length = projected.size(1)
        if seq_idx is not None and seq_idx.size(1) != length:
            # Bridge counted for another length: under CP it takes the rank's share, and this is the whole row.
            ends = get_cu_seqlens(packed_seq_params)[1:]
            positions = torch.arange(length, dtype=ends.dtype, device=ends.device)
            seq_idx = torch.bucketize(positions, ends, right=True, out_int32=True)[None]
        output = self.scan(projected, *weights, D, groups=ngroups, samples=seq_idx)
        self.ran = True
        return output


def replace_scan(layer: Any, scan: Scan, kernels: tuple[str, ...]) -> None:
    layer.split_conv1d_scan = ScanSlot(scan, kernels)


def kernels_run(layer: Any) -> tuple[str, ...]:
    slot = layer.split_conv1d_scan
    return slot.kernels if slot.ran else ()
