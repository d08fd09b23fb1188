"""Everything in this plugin that reaches into Bridge's or Core's internals."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from megatron.bridge.models.hf_pretrained.causal_lm import PreTrainedCausalLM
from megatron.bridge.models.hf_pretrained.state import SafeTensorsStateSource, StateDict, StateSource
from torch.distributed import ProcessGroup

from core_hooks import Chunk, Seam, require_seams

_LAYER = "megatron.core.ssm.gated_delta_net.gdn:GatedDeltaNet"
_COMMON = "megatron.core.ssm.gated_delta_net.common"
_VISION = "megatron.bridge.models.qwen_vl.qwen35_vl_bridge"

SEAMS = (
    Seam(f"{_COMMON}:HAVE_FLA", "building GDN layers without FLA"),
    Seam(f"{_COMMON}:get_parameter_local_cp", "the reference convolution under context parallelism"),
    Seam(f"{_LAYER}.pre_gated_delta_rule", "replacing the convolution, which has no slot"),
    Seam(f"{_LAYER}._split_projection", "the reference convolution"),
    Seam(f"{_LAYER}._resolve_cu_seqlens", "dropping empty segments"),
    Seam(f"{_VISION}:Qwen35VLBridge.text_only_pretrained", "loading the text model of a released checkpoint"),
    Seam(f"{_VISION}:Qwen35VLMoEBridge.text_only_pretrained", "loading the text model of a released checkpoint"),
)


def check() -> None:
    require_seams("megaplug-qwen35", SEAMS)


def gdn_layers(chunk: Chunk) -> list[Any]:
    from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet

    return [module for module in chunk.modules() if isinstance(module, GatedDeltaNet)]


def build_without_fla() -> None:
    """Core refuses to build the layer without FLA, even when none of FLA's kernels will run."""
    from megatron.core.ssm.gated_delta_net import common

    common.HAVE_FLA = True


def filter_boundaries(layer: Any, remember: Callable[..., torch.Tensor]) -> None:
    """Route the boundaries that the convolution and the recurrence get through `remember(offsets, check)`.

    `check()` is Core's own validation, which waits for the GPU twice.
    """
    stock = layer._resolve_cu_seqlens

    def resolve(padded: torch.Tensor | None, actual: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
        return remember(actual if padded is None else padded, partial(stock, padded, actual, *rest, **options))

    layer._resolve_cu_seqlens = resolve


def replace_preparation(layer: Any, prepare: Callable[..., tuple[torch.Tensor, ...]]) -> None:
    """Have `prepare` turn the input projection into the recurrence's inputs, for this rank's heads."""
    from megatron.core.ssm.gated_delta_net.common import get_parameter_local_cp

    def pre_gated_delta_rule(
        projected: torch.Tensor, batch: int, length: int, cp_size: int, cp_group: ProcessGroup, offsets: Any = None
    ) -> tuple[torch.Tensor, ...]:
        mixed, gate, beta, alpha = layer._split_projection(projected.transpose(0, 1), batch, length, cp_size)
        mine = partial(get_parameter_local_cp, dim=0, cp_group=cp_group)
        widths = [layer.qk_dim_local_tp, layer.qk_dim_local_tp, layer.v_dim_local_tp]
        query, key, value, beta, decay = prepare(
            mixed,
            beta,
            alpha,
            kernel=mine(layer.conv1d.weight, split_sections=widths),
            a_log=mine(layer.A_log),
            dt_bias=mine(layer.dt_bias),
            head_sizes=(layer.key_head_dim, layer.value_head_dim),
            offsets=offsets,
        )
        return query, key, value, gate.contiguous(), beta, decay

    layer.pre_gated_delta_rule = pre_gated_delta_rule


class _TextWeights(StateSource):
    """A released checkpoint's tensors, under the names of a text-only one."""

    def __init__(self, folder: str) -> None:
        self._stored = SafeTensorsStateSource(folder)

    @cached_property
    def _names(self) -> dict[str, str]:
        """Read when needed, since `check` and `plan` have only the config."""
        return {
            name.replace("model.language_model.", "model.", 1): name
            for name in self._stored.get_all_keys()
            if not name.startswith("model.visual.")
        }

    def get_all_keys(self) -> list[str]:
        return sorted(self._names)

    def load_tensors(self, keys: list[str]) -> dict[str, torch.Tensor]:
        tensors = self._stored.load_tensors([self._names[key] for key in keys])
        return {key: tensors[self._names[key]] for key in keys}


def allow_text_only(text_config: Callable[[Any], Any]) -> None:
    """Fill in Bridge's `text_only=True` for Qwen3.5, which it leaves unimplemented."""
    from megatron.bridge.models.qwen_vl.qwen35_vl_bridge import Qwen35VLBridge, Qwen35VLMoEBridge

    def text_only_pretrained(bridge: Any, released: Any) -> PreTrainedCausalLM:
        text: PreTrainedCausalLM[Any] = PreTrainedCausalLM(released.model_name_or_path)
        text.config = text_config(released.config)
        text._text_only = True
        text._state_dict_accessor = StateDict(_TextWeights(released.model_name_or_path))
        return text

    Qwen35VLBridge.text_only_pretrained = Qwen35VLMoEBridge.text_only_pretrained = text_only_pretrained
