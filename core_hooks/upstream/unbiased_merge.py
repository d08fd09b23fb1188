"""Round Bridge's merge of LoRA into BF16 weights stochastically, for an engine that must follow a model in training.

The base weights are exact in BF16. So rounding to the nearest value would drop every update below half a unit in the
last place, and the engine would sample from a model much closer to the base than the trainer's is.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from core_hooks.api.seams import Seam
from core_hooks.upstream.patching import arguments_by_name

if TYPE_CHECKING:
    from torch import Tensor

_BRIDGE = "megatron.bridge.models.conversion.peft_bridge:MegatronPeftBridge"
_REASON = "keeping LoRA's small updates in an engine's weights"
_MERGE = Seam(f"{_BRIDGE}._merge_lora_adapter_weights", _REASON)
_MERGE_STACKED = Seam(f"{_BRIDGE}._merge_grouped_export_adapter_weights", _REASON)


@contextlib.contextmanager
def merging_without_bias() -> Iterator[None]:
    with _MERGE.replaced(_in_fp32(_MERGE.get())), _MERGE_STACKED.replaced(_in_fp32(_MERGE_STACKED.get())):
        yield


def _in_fp32(original: Callable[..., "dict[str, Tensor]"]) -> Callable[..., "dict[str, Tensor]"]:
    import torch

    @wraps(original)
    def merge(*args: Any, **kwargs: Any) -> "dict[str, Tensor]":
        arguments = arguments_by_name(original, args, kwargs)
        weights = arguments["converted_weights_dict"]
        widened = {name: weight.float() for name, weight in weights.items() if weight.dtype == torch.bfloat16}
        merged = original(**arguments | {"converted_weights_dict": weights | widened})
        return merged | {name: _rounded(merged[name], seed=zlib.crc32(name.encode())) for name in widened}

    return merge


def _rounded(weight: "Tensor", seed: int) -> "Tensor":
    """BF16 is the upper half of FP32. Random lower bits carry into it as often as makes the mean exact.

    The seed is fixed, so all ranks get the same weights, and so does a resumed run.
    """
    import torch

    generator = torch.Generator(weight.device).manual_seed(seed)
    bits = torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
    return bits.add_(weight.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
