"""Put a backend's kernels into Core's GDN layers, and note the ones that run."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from core_hooks import Chunk, Config, Hardware, Machine, ModelConfig
from megaplug_qwen35 import upstream
from megaplug_qwen35.gdn import reference
from megaplug_qwen35.gdn.backends import can_keep_states

_CORE_NAMES = {"flash_qla": "fla", "fla": "fla", "transformer_engine": "transformer_engine", "reference": "torch"}
_RULE_NAMES = {
    "flash_qla": "FlashQLA gated delta rule",
    "fla": "FLA gated delta rule",
    "transformer_engine": "cuDNN gated delta rule",
    "reference": "PyTorch gated delta rule",
}

_nonempty: WeakIdKeyDictionary = WeakIdKeyDictionary()
_worth_splitting: WeakIdKeyDictionary = WeakIdKeyDictionary()


def configure(name: str, config: Config) -> None:
    config.model.gdn_kernel_backend = _CORE_NAMES[name]
    if name == "reference":
        config.model.gdn_pre_gated_delta_rule_fusion = config.model.gdn_gated_output_norm_fusion = False
        upstream.build_without_fla()


def install(name: str, chunk: Chunk) -> None:
    for layer in upstream.gdn_layers(chunk):
        upstream.filter_boundaries(layer, without_empty_segments)
        if name == "reference":
            upstream.replace_preparation(layer, reference.prepare)
        rule = _Rule(name, _kernel(name, layer.gated_delta_rule))
        del layer.gated_delta_rule  # Transformer Engine's is a module, which a plain attribute cannot replace
        layer.gated_delta_rule = rule
        # A speedup may call the rule without the rest of the layer.
        layer.register_forward_pre_hook(lambda layer, _: layer.gated_delta_rule.ran.update(_others(name, layer.config)))


def kernels(chunk: Chunk) -> list[str]:
    return [name for layer in upstream.gdn_layers(chunk) for name in sorted(layer.gated_delta_rule.ran)]


def without_empty_segments(offsets: Tensor, check: Callable[[], Any]) -> Tensor:
    """Loaders pad the offsets with empty segments, on which FlashQLA crashes.

    All the layers see one tensor a micro-batch, so it is checked and filtered once.
    """
    if offsets not in _nonempty:
        check()
        _nonempty[offsets] = torch.unique_consecutive(offsets)
    return _nonempty[offsets]


class _Rule:
    def __init__(self, name: str, kernel: Callable[..., Any]) -> None:
        self._name, self._kernel = name, kernel
        self.ran: set[str] = set()

    def __call__(self, **inputs: Any) -> Any:
        self.ran.add(_RULE_NAMES[self._name])
        return self._kernel(**inputs)

    def packed(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, offsets: Tensor, on_host: Tensor
    ) -> Tensor:
        """The `PackedDeltaRule` protocol of the speedup `fused_gdn`."""
        options: dict[str, Any] = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": False}
        if self._name == "flash_qla":
            options["auto_cp"] = _tell_flash_qla(offsets, on_host, v.size(2))
        stock = partial(self, q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=offsets, **options)
        if self._name != "flash_qla" or options["auto_cp"] or not _can_keep_states():
            return stock()[0]
        from megaplug_qwen35.gdn.kept_states import gated_delta_rule, whole_heads

        with whole_heads():
            if not torch.is_grad_enabled():
                return stock()[0]
            self.ran |= {_RULE_NAMES[self._name], "FlashQLA with kept states"}
            return gated_delta_rule(q, k, v, g, beta, offsets)


@cache
def _can_keep_states() -> bool:
    card = Hardware("cuda", capability=torch.cuda.get_device_capability())
    return can_keep_states(Machine(card, lambda name: Version(version(name))))


def _tell_flash_qla(offsets: Tensor, on_host: Tensor, heads: int) -> bool:
    """Spare it reading the offsets back, and return whether the longest sample would keep most of the GPU idle."""
    if offsets not in _worth_splitting:
        from flash_qla.utils.index import prepare_varlen_metadata

        prepare_varlen_metadata(offsets, on_host)
        share = int(on_host[-1]) * heads / torch.cuda.get_device_properties(offsets.device).multi_processor_count
        _worth_splitting[offsets] = int(on_host.diff().max()) > max(1024, 2 * share)
    return _worth_splitting[offsets]


def _kernel(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    if name == "reference":
        return reference.gated_delta_rule
    if name == "flash_qla":
        from flash_qla import chunk_gated_delta_rule

        return chunk_gated_delta_rule
    if name == "fla":
        os.environ["FLA_FLASH_QLA"] = "0"  # or FLA hands the work to FlashQLA whenever that is installed
    return stock


def _others(name: str, config: ModelConfig) -> list[str]:
    if name == "reference":
        return ["PyTorch convolution"]
    convolution = "Core fused convolution and gates" if config.gdn_pre_gated_delta_rule_fusion else "FLA convolution"
    return [convolution, "Core fused gated norm"] if config.gdn_gated_output_norm_fusion else [convolution]
