"""The micro-batch that goes through a training step, and the stages of the step that a speedup can replace.

The stages run in this order: fetch, merge, shard, forward, head, loss. Nothing here imports torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Protocol

from core_hooks.api.types import Chunk, Config, ModelConfig

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from numpy import ndarray
    from torch import Tensor

type Columns = Mapping[str, Any]
"""What a data loader yields for one micro-batch: tensors on the CPU, under Bridge's names and the dataset's own."""

type LossFunction = Callable[..., Any]
"""Core calls it with the model's output. It returns the summed loss, the number of tokens, and the metrics."""

ROW_LENGTHS = "merged_row_lengths"
"""The column in which a merged row lists the lengths of the rows that it was made from."""


@dataclass(frozen=True)
class Rows:
    """The rows of a micro-batch on the CPU, before context parallelism shards them. Reading them waits for no GPU."""

    columns: Columns

    @property
    def loss_mask(self) -> "Tensor":
        """Its shape is [rows, length]. It is zero for a token that is not supervised."""
        return self.columns["loss_mask"]

    @property
    def padding_mask(self) -> "Tensor | None":
        """Its shape is [rows, length]. It is True for padding."""
        return self.columns.get("padding_mask")

    @property
    def cu_seqlens(self) -> "Tensor | None":
        """The boundaries of a packed row's samples, with their padding. None if the rows have no `cu_seqlens_q`."""
        padded = self.columns.get("cu_seqlens_q_padded")
        return self.columns.get("cu_seqlens_q") if padded is None else padded

    @property
    def length(self) -> int:
        """The number of tokens in a row."""
        return self.columns["tokens"].size(1)

    @property
    def merged_lengths(self) -> Sequence[int]:
        """The lengths of the packed rows that were merged into this one, or else its own length alone."""
        return self.columns.get(ROW_LENGTHS, [self.length])


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """This context-parallel rank's shard of a micro-batch, on the device, under the names of the model's arguments.

    The tensors are [rows, length / CP]. A pipeline stage has None for those that it does not read. The model reads
    the micro-batch from nowhere else, so a `forward` stage may give it copies in buffers with fixed addresses.
    """

    input_ids: "Tensor | None"
    position_ids: "Tensor | None"
    attention_mask: "Tensor | None"
    labels: "Tensor | None"
    loss_mask: "Tensor | None"
    padding_mask: "Tensor | None"
    packed_seq_params: "PackedSeqParams | None"


@dataclass(kw_only=True)
class MicroBatch:
    """One forward pass through one model chunk. The stages fill it in as it goes through them."""

    config: Config
    chunk: Chunk
    schedule_config: ModelConfig
    """The config that Core's schedule reads. It alone is sure to have functions such as `grad_scale_func`."""

    micro_batches: int
    """How many micro-batches this rank runs in a step."""

    has_objective: bool
    """If True, a token's weight in the loss is not its `loss_mask`, and is known only in the backward pass."""

    fetched: Rows | None = None
    """The rows as they were fetched and merged. None on a rank that reads no data."""

    rows: Rows | None = None
    """The rows that `inputs` were made from. They are the fetched ones, unless a script's own step changed them.
    None where Core's packing scheduler, or a script's own step, makes the inputs some other way."""

    inputs: ModelInputs | None = None
    """They are set when the model is called."""

    checks_loss_for_nan: bool = True
    """A stage may turn off Bridge's check of the loss, which waits for the GPU."""


class Head(Protocol):
    """The output layer together with the cross entropy, for one micro-batch.

    `hidden_states` is [length, rows, hidden size], and is sharded under sequence parallelism. `labels` is
    [rows, length]. `weight` is the tied embedding, or None where `output_layer` has its own.
    """

    def losses(self, hidden_states: "Tensor", output_layer: Any, weight: "Tensor | None", labels: "Tensor") -> "Tensor":
        """Return each token's loss, as [rows, length]."""

    def mtp_losses(
        self, hidden_states: "Tensor", output_layer: Any, weight: "Tensor | None", labels: "Tensor"
    ) -> "tuple[Tensor, Tensor]":
        """Return one MTP depth's losses, as [rows, length], and its most likely tokens, as [length, rows]."""


class SoftmaxKernels(Protocol):
    """The two passes over one TP rank's logits, [tokens, vocabulary / TP], for an objective that has `HeadOptions`.

    Below, s is (logit - largest) / temperature. The other tensors are contiguous, and have a row for each token.
    """

    def softmax_sums(self, logits: "Tensor", temperature: float) -> "Tensor":
        """Return [tokens, 3] in FP32: a row's largest logit, its sum of exp(s), and its sum of s exp(s)."""

    def softmax_gradient(
        self, logits: "Tensor", temperature: float, terms: "Tensor", columns: "Tensor", additions: "Tensor"
    ) -> "Tensor":
        """Return exp(s) (factor + slope s), in the logits' type. `terms` is [tokens, 3]: largest, factor and slope.

        Before the result is rounded, each of `additions` is added at its entry of `columns`. Those may repeat.
        The result may overwrite `logits`.
        """


@dataclass(frozen=True, kw_only=True)
class Merge:
    """A way to run several of a step's micro-batches in one forward pass. It is used only in training."""

    count: Callable[[Config, int], int]
    """Given the number of micro-batches in a step, return how many to merge at a time."""

    merge: Callable[[Sequence[Columns]], Columns]
    """Return the columns of one packed row that holds all their samples."""


@dataclass(frozen=True, kw_only=True)
class Stages:
    """The stages that a speedup replaces. Each is Megatron's own where it is None."""

    merge: Merge | None = None

    shard: "Callable[[MicroBatch, PackedSeqParams], None] | None" = None
    """Complete the `PackedSeqParams` of a packed row from `batch.rows`, in Core's place. They come without
    `total_tokens` and `seq_idx`, which a hybrid model needs."""

    forward: "Callable[[MicroBatch, Callable[[ModelInputs], Tensor]], Tensor] | None" = None
    """Call the given function, which runs the model chunk and its head, on `batch.inputs` or on a copy of them."""

    head: Callable[[MicroBatch], Head] | None = None
    """Return the head for this micro-batch. It is called on the last pipeline stage, before the model runs."""

    softmax: Callable[[MicroBatch], SoftmaxKernels | None] | None = None
    """An objective that has `HeadOptions` does not use `head`. Return kernels for the host's own head, or None."""

    def replaced(self) -> dict[str, Any]:
        """Return the stages that are not None, by name."""
        stages = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: stage for name, stage in stages.items() if stage is not None}


def context_parallel_order(boundaries: "ndarray", cp_size: int) -> "ndarray":
    """Return the positions in a row of CP rank 0's tokens, then those of rank 1's, and so on.

    `boundaries` holds the start of each sample, and then the row's length. This is the load-balanced zigzag order: a
    sample is cut into 2 x `cp_size` chunks, and rank r gets the r-th from its front and the r-th from its back.
    """
    import numpy as np

    lengths = np.diff(boundaries)
    position_in_sample = np.arange(boundaries[-1]) - boundaries[:-1].repeat(lengths)
    chunk = position_in_sample * 2 * cp_size // lengths.repeat(lengths)
    rank = np.minimum(chunk, 2 * cp_size - 1 - chunk)
    return np.argsort(rank, kind="stable")
