"""Have Bridge join Hugging Face's matrices on the GPU, such as the query, key and value into `linear_qkv`.

On the CPU, each join writes up to three copies into fresh memory, which takes longer than the upload.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from core_hooks.api.seams import Seam

_MAPPINGS = "megatron.bridge.models.conversion.param_mapping"
_REASON = "joining a folder's matrices on the GPU"
_JOIN_ATTENTION = Seam(f"{_MAPPINGS}:QKVMapping.hf_to_megatron", _REASON)
_JOIN_MLP = Seam(f"{_MAPPINGS}:GatedMLPMapping.hf_to_megatron", _REASON)
_JOIN_GDN = Seam(f"{_MAPPINGS}:GDNLinearMappingSeparate.hf_to_megatron", _REASON)


@contextlib.contextmanager
def joining_on_gpu() -> Iterator[None]:
    """Only these three mappings are known to take tensors on any device."""
    with contextlib.ExitStack() as stack:
        for seam in (_JOIN_ATTENTION, _JOIN_MLP, _JOIN_GDN):
            stack.enter_context(seam.replaced(_after_upload(seam.get())))
        yield


def _after_upload(join: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(join)
    def upload_and_join(mapping: Any, hf_weights: Mapping[str, Any], megatron_module: Any) -> Any:
        device = next(megatron_module.parameters()).device
        # The first TP rank joins the matrices, and sends the others their shards.
        if device.type == "cuda" and mapping.tp_rank == 0:
            hf_weights = {name: weight.to(device) for name, weight in hf_weights.items()}
        return join(mapping, hf_weights, megatron_module)

    return upload_and_join
