"""Give a callback the current weights in Hugging Face's form, as an inference engine takes them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.core.utils import unwrap_model
from torch import Tensor

from core_hooks.api.errors import MegaplugError
from core_hooks.builtin.huggingface import hf_config
from core_hooks.plan.base_weights import weight_format
from core_hooks.plan.pinned_base import hf_base
from core_hooks.plan.plan import Plan
from core_hooks.upstream.expert_merge import merging_stacked_experts
from core_hooks.upstream.token_rows import TokenRows
from core_hooks.upstream.unbiased_merge import merging_without_bias


class HfWeights:
    """This is `Run.hf_weights`. Every rank must read it to the end, since each tensor is gathered as it is read."""

    def __init__(self, plan: Plan, model: list[Any]) -> None:
        """`model` is this rank's chunks, in Core's wrappers."""
        self._plan = plan
        self._model = model

    @torch.no_grad()
    def __call__(self) -> Iterator[tuple[str, Tensor]]:
        if base_format := weight_format(self._plan.components.backends):
            raise MegaplugError(f"The weights cannot be read under base_weights={base_format.name}. Drop that.")
        with merging_stacked_experts(), merging_without_bias():
            self._bring_up_to_date()
            weights = self._bridge.export_hf_weights(unwrap_model(self._model), cpu=False, show_progress=False)
            for name, weight, *_ in weights:
                yield name, weight.detach()

    def _bring_up_to_date(self) -> None:
        """Do what the next forward pass would: finish gathering the updated parameters, and write the token rows."""
        for chunk in self._model:
            if self._plan.config.ddp.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)
            for module in chunk.modules():
                if isinstance(module, TokenRows):
                    module.write()

    @cached_property
    def _bridge(self) -> Any:
        config = self._plan.config
        folder = hf_base(config)
        if folder is None:
            raise MegaplugError("Only a run that starts from a Hugging Face model has its weights in that form.")
        is_text_only = getattr(config.model, "hf_model_text_only", None) is True
        bridge = AutoBridge.from_hf_pretrained(str(folder), text_only=is_text_only)
        # Bridge cuts the embedding and the head down to this size, and new tokens may have grown them.
        hf_config(bridge).vocab_size = config.model.vocab_size
        return bridge
