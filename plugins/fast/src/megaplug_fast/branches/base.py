"""The interface of a fused branch, which computes x + f(norm(x)): attention, an MLP, an MoE, GDN or Mamba."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.branches.modules import ProjectionBuilder
from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.ops.norm import Norm
from megaplug_fast.ops.projection import Output
from megaplug_fast.token_layout import TokenLayout


class LayerInputs(NamedTuple):
    """What differs between micro-batches, beside the hidden states. Megatron gives its layers all but the first."""

    batch: TokenLayout
    packed_seq_params: PackedSeqParams | None = None
    attention_mask: Tensor | None = None
    rotary_pos_emb: Tensor | None = None
    padding_mask: Tensor | None = None


class Trip(Protocol):
    """One pass of a layer's tokens through the all-to-all to their experts, and back."""

    @property
    def group(self) -> ProcessGroup: ...

    @property
    def is_unread(self) -> bool:
        """Nothing reads the experts' output."""

    @property
    def skips_spare_rows(self) -> bool:
        """`run_experts` may be given more rows than have arrived. Whatever those hold reaches no other result."""

    def splits(self) -> tuple[list[int], list[int]]:
        """Wait for the counts. Return how many rows go to each rank, and how many come from each."""

    def run_experts(self, tokens: Tensor, probs: Tensor, first_row: int = 0) -> Tensor:
        """The arguments hold the rows that have arrived, from `first_row` on, as far as they have room."""

    def through_dispatcher(self, outgoing: list[Tensor]) -> Tensor:
        """Make the whole trip with Megatron's dispatcher."""


type Describe = Callable[[LayerInputs, Any], Any]
"""A function that describes a micro-batch's samples in tensors, which may be nested in tuples.

Its second argument is the captured micro-batch's description, or None during the capture. Its result may differ from
that description only in the values of its tensors. It returns None for samples that it cannot describe in that way.
Layers whose functions compare equal share one description.
"""


class FixedForm(NamedTuple):
    """A way to run a mixer with shapes that do not depend on the samples."""

    describe: Describe
    kernel: Callable[..., Tensor]
    """It takes the description, and then the mixer's inputs."""


class Runner(Protocol):
    """A branch's only way to its micro-batch.

    Under CUDA graphs, a branch's own Python runs for one micro-batch, and the others replay its kernels. Only the
    functions that it hands to these methods run every time.
    """

    def read[Result](self, function: Callable[..., Result], /, *constants: Hashable) -> Result:
        """Return `function(layer_inputs, *constants)`. Micro-batches may differ only in the values of its tensors."""

    def eagerly[Result](self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        """Return `function(layer_inputs, *arguments)`, whose kernels may depend on the samples.

        Each tensor that it needs must be among the arguments, where tuples are looked into. Its results have the same
        shapes for every micro-batch.
        """

    def mix(self, function: Callable[..., Tensor], form: FixedForm | None, /, *inputs: Tensor) -> Tensor:
        """Do what `eagerly` does. `form` computes the same, and is captured if it can describe the samples."""

    def on_cpu(self, step: Callable[[], object]) -> None:
        """Call `step` at this point. It must own the tensors that it reads."""

    def visit_experts(self, trip: Trip, outgoing: list[Tensor]) -> Tensor:
        """Return the experts' output for the tokens and probabilities in `outgoing`, which is emptied to free them."""


@dataclass(frozen=True)
class EagerRunner:
    inputs: LayerInputs

    def eagerly[Result](self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        return function(self.inputs, *arguments)

    read = eagerly

    def mix(self, function: Callable[..., Tensor], form: FixedForm | None, /, *inputs: Tensor) -> Tensor:
        return function(self.inputs, *inputs)

    def on_cpu(self, step: Callable[[], object]) -> None:
        step()

    def visit_experts(self, trip: Trip, outgoing: list[Tensor]) -> Tensor:
        return trip.through_dispatcher(outgoing)


def row_order(inputs: LayerInputs) -> tuple[Tensor, Exchange | None]:
    """Return each token's position in its sample, and the way from this rank's tokens to that order."""
    return inputs.batch.row.positions, inputs.batch.exchange


class Branch(ABC):
    """It is built from Megatron's layer in the first pass, once the adapters are added and DDP has made its buffers."""

    attribute: ClassVar[str]
    """The attribute of Megatron's layer that holds the branch, such as "mlp"."""
    class_names: ClassVar[tuple[str, ...]]
    """The exact classes that this attribute may have. Other subclasses are left alone."""
    norm: Norm
    kernels: list[str]
    """What the run's manifest lists for this branch."""

    @classmethod
    def can_replace(cls, module: Any) -> bool:
        return type(module).__name__ in cls.class_names and not upstream.has_post_norm_before_adapter(module)

    @abstractmethod
    def __init__(self, layer: MegatronModule, chunk: Chunk, builder: ProjectionBuilder) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, runner: Runner, use: Output) -> Tensor:
        """Return the branch's output. It and `x` are [tokens, hidden size]."""
