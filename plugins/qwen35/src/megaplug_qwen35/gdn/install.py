"""Put a backend's kernels into Core's GDN layers, and record the ones that run."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from core_hooks import Chunk, Config, Hardware, Machine, ModelConfig, Seam
from megaplug_qwen35 import upstream
from megaplug_qwen35.gdn import reference
from megaplug_qwen35.gdn.backends import can_keep_states

_PREPARE_METADATA = Seam(
    "flash_qla.utils.index:prepare_varlen_metadata", "giving FlashQLA the boundaries on the CPU", check_at_start=False
)

_CORE_NAMES = {"flash_qla": "fla", "fla": "fla", "transformer_engine": "transformer_engine", "reference": "torch"}
_RULE_NAMES = {
    "flash_qla": "FlashQLA gated delta rule",
    "fla": "FLA gated delta rule",
    "transformer_engine": "cuDNN gated delta rule",
    "reference": "PyTorch gated delta rule",
}

# All the layers see the same `cu_seqlens` tensor in a micro-batch, so these remember their answers by that tensor.
_nonempty_boundaries: WeakIdKeyDictionary = WeakIdKeyDictionary()
_is_worth_splitting: WeakIdKeyDictionary = WeakIdKeyDictionary()


def configure(backend: str, config: Config) -> None:
    config.model.gdn_kernel_backend = _CORE_NAMES[backend]
    if backend == "reference":
        config.model.gdn_pre_gated_delta_rule_fusion = False
        config.model.gdn_gated_output_norm_fusion = False
        upstream.build_without_fla()


def install(backend: str, chunk: Chunk) -> None:
    # A speedup may call the rule without the rest of the layer, so the other kernels count only if the layer runs.
    def record_other_kernels(layer: Any, inputs: Any) -> None:
        layer.gated_delta_rule.ran.update(_other_kernels(backend, layer.config))

    for layer in upstream.gdn_layers(chunk):
        upstream.filter_boundaries(layer, without_empty_segments)
        if backend == "reference":
            upstream.replace_preparation(layer, reference.prepare)
        kernel = _choose_kernel(backend, layer.gated_delta_rule)
        upstream.replace_delta_rule(layer, _DeltaRule(backend, kernel))
        layer.register_forward_pre_hook(record_other_kernels)


def kernels(chunk: Chunk) -> list[str]:
    return [name for layer in upstream.gdn_layers(chunk) for name in sorted(layer.gated_delta_rule.ran)]


def without_empty_segments(cu_seqlens: Tensor, validate: Callable[[], Any]) -> Tensor:
    """Drop the empty segments that loaders pad `cu_seqlens` with, on which FlashQLA crashes."""
    if cu_seqlens not in _nonempty_boundaries:
        validate()
        _nonempty_boundaries[cu_seqlens] = torch.unique_consecutive(cu_seqlens)
    return _nonempty_boundaries[cu_seqlens]


class _DeltaRule:
    """A layer's `gated_delta_rule`, which calls a backend's kernel and records in `ran` that it did.

    Its other methods are the `PackedDeltaRule` protocol of the speedup `fused_gdn`.
    """

    def __init__(self, backend: str, kernel: Callable[..., Any]) -> None:
        self._backend = backend
        self._kernel = kernel
        self.ran: set[str] = set()

    def __call__(self, **inputs: Any) -> Any:
        self.ran.add(_RULE_NAMES[self._backend])
        return self._kernel(**inputs)

    @property
    def takes_chunks(self) -> bool:
        return self._backend == "flash_qla" and _can_keep_states()

    def in_chunks(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Sequence[Tensor]) -> Tensor:
        from megaplug_qwen35.gdn.kept_states import with_chunks

        return self._on_whole_segments(q, k, v, g, beta, with_chunks(*chunks))

    def packed(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, cu_seqlens_cpu: Tensor
    ) -> Tensor:
        options: dict[str, Any] = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": False}
        if self._backend == "flash_qla":
            options["auto_cp"] = _prepare_flash_qla(cu_seqlens, cu_seqlens_cpu, heads=v.size(2))
            if not options["auto_cp"] and _can_keep_states():
                return self._on_whole_segments(q, k, v, g, beta, cu_seqlens)
        return self(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=cu_seqlens, **options)[0]

    def _on_whole_segments(self, *inputs: Tensor) -> Tensor:
        from megaplug_qwen35.gdn.kept_states import gated_delta_rule, whole_heads

        self.ran.add(_RULE_NAMES[self._backend])
        if torch.is_grad_enabled():
            self.ran.add("FlashQLA with kept states")
        with whole_heads():
            return gated_delta_rule(*inputs)


@cache
def _can_keep_states() -> bool:
    gpu = Hardware("cuda", capability=torch.cuda.get_device_capability())
    return can_keep_states(Machine(gpu, lambda name: Version(version(name))))


def _prepare_flash_qla(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor, heads: int) -> bool:
    """Give FlashQLA the CPU's copy of the boundaries, so that it does not read them back from the GPU.

    Return whether the longest sample would keep most of the GPU idle, and so is worth splitting.
    """
    if cu_seqlens not in _is_worth_splitting:
        _PREPARE_METADATA.get()(cu_seqlens, cu_seqlens_cpu)
        sm_count = torch.cuda.get_device_properties(cu_seqlens.device).multi_processor_count
        tokens_per_sm = int(cu_seqlens_cpu[-1]) * heads / sm_count
        longest_sample = int(cu_seqlens_cpu.diff().max())
        _is_worth_splitting[cu_seqlens] = longest_sample > max(1024, 2 * tokens_per_sm)
    return _is_worth_splitting[cu_seqlens]


def _choose_kernel(backend: str, core_kernel: Callable[..., Any]) -> Callable[..., Any]:
    if backend == "reference":
        return reference.gated_delta_rule
    if backend == "flash_qla":
        from flash_qla import chunk_gated_delta_rule

        return chunk_gated_delta_rule
    if backend == "fla":
        # Without this, FLA hands the work to FlashQLA whenever that is installed.
        os.environ["FLA_FLASH_QLA"] = "0"
    return core_kernel


def _other_kernels(backend: str, config: ModelConfig) -> list[str]:
    """Name the kernels that a layer runs around its delta rule."""
    if backend == "reference":
        return ["PyTorch convolution"]
    convolution = "Core fused convolution and gates" if config.gdn_pre_gated_delta_rule_fusion else "FLA convolution"
    return [convolution, "Core fused gated norm"] if config.gdn_gated_output_norm_fusion else [convolution]
