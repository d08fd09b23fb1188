"""What every fused layer is: a norm, a branch, and the sum with the residual."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast.context import MicroBatch
from megaplug_fast.layers.modules import Projections
from megaplug_fast.ops.norm import Norm
from megaplug_fast.ops.projection import Output


class Call(NamedTuple):
    """One pass through one layer."""

    batch: MicroBatch
    use: Output
    packed_seq_params: Any = None
    attention_mask: Tensor | None = None
    rotary_pos_emb: Tensor | None = None
    padding_mask: Tensor | None = None


class FusedLayer(ABC):
    """Built from Core's layer at its first pass, when the adapters are on and the parameters have their places."""

    part: ClassVar[str]
    """The attribute of Core's layer that it replaces."""
    class_name: ClassVar[str]
    """That attribute's exact class."""
    norm: Norm
    kernels: list[str]

    @abstractmethod
    def __init__(self, layer: MegatronModule, chunk: Chunk, read: Projections) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, call: Call) -> Tensor:
        """From the layer's input to its output, both [tokens, hidden size]."""
