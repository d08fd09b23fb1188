"""What the fused layers need to know of a micro-batch: where its samples lie, and which tokens this rank holds."""

import copy
import weakref
from collections import deque
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from core_hooks import context_parallel_order
from megaplug_fast.ops.exchange import Exchange
from megaplug_fast.rows import Row, upload

if TYPE_CHECKING:
    from megaplug_fast.ops.sharing import Sharing


class RowShape(NamedTuple):
    """The rows of a micro-batch, before context parallelism shards them."""

    cu_seqlens: Tensor
    """These are the boundaries of a row's samples, with their padding."""

    length: int
    batch_size: int = 1
    """Core's hidden states are [length, batch size, hidden size], so the rows' tokens are interleaved."""

    merged_lengths: Sequence[int] = ()
    """Packed rows of these lengths were merged into the one row."""

    padding: Sequence[range] = ()
    """These positions are known to hold only padding."""


class Sequences(NamedTuple):
    """The rows that a router's auxiliary loss keeps apart."""

    row_ids: Tensor
    """For each of this CP rank's tokens, this is the index of the row that it came from."""

    merged_rows: int
    batch_size: int


class TokenLayout:
    """It is worked out on the CPU, once for a micro-batch. Each tensor is uploaded when a layer first needs it."""

    def __init__(self, shape: RowShape, cp_group: ProcessGroup, device: torch.device) -> None:
        self._shape = shape._replace(cu_seqlens=shape.cu_seqlens.cpu())
        self._cp_group = cp_group
        self.device = device
        self.batch_size = shape.batch_size
        self.supervised: Tensor | None = None
        """Of the output of the model's last layer, only the tokens with these indices are read."""
        self.sharing: Sharing | None = None
        """If this is set, the hidden states have only the row's distinct tokens."""
        self._released: weakref.ref[Tensor] | None = None
        self._cos_sin: deque[tuple[Tensor, Tensor]] = deque(maxlen=2)
        """The latest angles, each with its result. Gemma has two sets, for its local and its global layers."""

    def with_sharing(self, sharing: "Sharing") -> Self:
        layout = copy.copy(self)
        layout.sharing = sharing
        layout.supervised = None
        layout._cos_sin = deque(maxlen=2)
        return layout

    def attach(self, packed_seq_params: Any) -> None:
        """Core gives every layer its micro-batch's `PackedSeqParams`, even in a recomputation, so they carry this."""
        packed_seq_params.token_layout = self

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Whoever copies the `PackedSeqParams` may change their boundaries, so the copy gets no layout."""

    def release(self, hidden_states: Tensor) -> None:
        """Note that nothing has saved this layer output for the backward pass, so the next layer may overwrite it."""
        self._released = weakref.ref(hidden_states)

    def may_overwrite(self, hidden_states: Tensor) -> bool:
        return self._released is not None and self._released() is hidden_states

    @cached_property
    def row(self) -> Row:
        """All the samples, unsharded and one after another. Rows that are not packed are one sample each."""
        shape = self._shape
        cu_seqlens = shape.cu_seqlens if self.batch_size == 1 else torch.arange(self.batch_size) * shape.length
        return Row(cu_seqlens, shape.length * self.batch_size, self.device, shape.padding)

    @cached_property
    def exchange(self) -> Exchange | None:
        """The way between this rank's hidden states and the order of `row`. None where the two are the same."""
        if self._cp_group.size() == self.batch_size == 1:
            return None
        gathered_order = upload(torch.from_numpy(self._gathered_order), self.device)
        inverse_order = upload(torch.from_numpy(np.argsort(self._gathered_order)), self.device)
        return Exchange(self._cp_group, gathered_order, inverse_order)

    @property
    def local_positions(self) -> np.ndarray:
        """The position in `row` of each of this CP rank's tokens."""
        return np.split(self._gathered_order, self._cp_group.size())[self._cp_group.rank()]

    @cached_property
    def sequences(self) -> Sequences:
        row_ends = np.cumsum(self._shape.merged_lengths or [self._shape.length] * self.batch_size)
        row_ids = np.searchsorted(row_ends, self.local_positions, "right").astype(np.int32)
        merged_rows = len(self._shape.merged_lengths) or 1
        return Sequences(upload(torch.from_numpy(row_ids), self.device), merged_rows, self.batch_size)

    def cos_sin(self, angles: Tensor, packed: bool, scale: float = 1) -> Tensor:
        """Return RoPE's cosines and sines times YaRN's `scale`, as [this rank's tokens, 2, rotary size / 2].

        Core's `angles` list every frequency twice. For packed rows they are indexed by the position in a sample.
        For other rows they are already sharded for this CP rank.
        """
        for earlier_angles, cos_sin in self._cos_sin:
            if earlier_angles.data_ptr() == angles.data_ptr():
                return cos_sin
        once = angles.flatten(1)[:, : angles.size(-1) // 2].float()
        if packed:
            by_token = once.index_select(0, self._local_sample_positions())
        else:
            by_token = once.repeat_interleave(self.batch_size, 0)
        cos_sin = torch.stack([by_token.cos(), by_token.sin()], dim=1) * scale
        self._cos_sin.append((angles, cos_sin))
        return cos_sin

    def _local_sample_positions(self) -> Tensor:
        """For each of this CP rank's tokens, return its position in its sample."""
        if self.sharing:
            return self.row.positions.index_select(0, self.sharing.compact.sources)
        if self.exchange is None:
            return self.row.positions
        local_positions = self.exchange.gathered.chunk(self._cp_group.size())[self._cp_group.rank()]
        return self.row.positions.index_select(0, local_positions)

    @cached_property
    def _gathered_order(self) -> np.ndarray:
        """The position in `row` of each token of CP rank 0's hidden states, then of rank 1's, and so on."""
        length = self._shape.length
        positions = np.arange(length)
        if self._cp_group.size() > 1:
            boundaries = np.append(self._shape.cu_seqlens.numpy().ravel(), length)
            positions = context_parallel_order(boundaries, self._cp_group.size())
        return (positions[:, None] + np.arange(self.batch_size) * length).ravel()


def attached_layout(packing: Any) -> TokenLayout | None:
    return getattr(packing, "token_layout", None)


def token_layout(packing: Any, shape: tuple[int, int], cp_group: ProcessGroup, device: torch.device) -> TokenLayout:
    """Return the layout of the micro-batch that has these `PackedSeqParams`, which are None for unpacked rows.

    `shape` is the length and the batch size of this CP rank's shard. Without `host_batch`, the first call for a
    packed micro-batch waits for the GPU.
    """
    local_length, batch_size = shape
    length = local_length * cp_group.size()
    if packing is None:
        return _unpacked_layout(length, batch_size, cp_group, device)
    if attached_layout(packing) is None:
        cu_seqlens = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
        TokenLayout(RowShape(cu_seqlens, length), cp_group, device).attach(packing)
    return packing.token_layout


@lru_cache(maxsize=16)
def _unpacked_layout(length: int, batch_size: int, cp_group: ProcessGroup, device: torch.device) -> TokenLayout:
    return TokenLayout(RowShape(torch.tensor([0]), length, batch_size), cp_group, device)
