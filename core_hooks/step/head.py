"""The head stage for an objective that needs more than each label's log-probability at a temperature of 1.

It calls the model's own output layer on a chunk of the supervised tokens at a time, and recomputes the logits of all
chunks but the last in the backward pass. So only one chunk's logits exist at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from core_hooks.api.batch import MicroBatch, SoftmaxKernels
from core_hooks.api.errors import MegaplugError
from core_hooks.api.objective import HeadOptions
from core_hooks.step import plain_softmax
from core_hooks.step.softmax import Softmax, SoftmaxSetting, WithGradients, compute_softmax
from core_hooks.step.unshard import shard
from core_hooks.upstream.vocabulary import unpadded_vocabulary_size

CHUNK_ELEMENTS = 2**27
"""A rank holds about this many logits at once. With two FP32 copies, BF16 ones take 1.25 GiB.

Each chunk reads the whole weight and adds to its whole gradient, so smaller chunks are slower.
"""

_BYTES_WITH_COPIES = 10
"""A BF16 logit and its two FP32 copies take this much. A speedup's kernels make no copies, so their chunks grow."""


class ObjectiveHead:
    """It serves one micro-batch. Its tokens are in the order of Core's hidden states: [length, rows], flattened."""

    mtp_losses = None
    """MTP keeps Core's own head."""

    def __init__(self, options: HeadOptions, batch: MicroBatch, kernels: SoftmaxKernels | None) -> None:
        self._options = options
        self._batch = batch
        self._kernels: SoftmaxKernels = kernels or plain_softmax
        self._vocab_size = unpadded_vocabulary_size(batch.config)
        self.outputs: dict[str, Tensor] = {}
        """`losses` leaves here what else the objective asked for, as this CP rank's shard of [rows, length, ...]."""

    def losses(self, hidden_states: Tensor, output_layer: Any, weight: Tensor | None, labels: Tensor) -> Tensor:
        batch = self._batch
        assert batch.inputs and batch.inputs.loss_mask is not None
        tp_group = batch.chunk.pg_collection.tp
        hidden = hidden_states.flatten(0, 1)
        supervised = batch.inputs.loss_mask.view_as(labels) != 0
        token_ids = torch.cat([labels[..., None], self._given_tokens(labels)], dim=-1)
        flat_ids = token_ids.transpose(0, 1).flatten(0, 1)

        # Under sequence parallelism, the output layer gathers the same positions of each TP rank's shard.
        shard_starts = torch.arange(0, labels.numel(), len(hidden), device=labels.device)
        needed = self._needed_positions(supervised, len(shard_starts))
        elements = CHUNK_ELEMENTS
        if self._kernels is not plain_softmax:
            elements = CHUNK_ELEMENTS * _BYTES_WITH_COPIES // hidden.element_size()
        chunk_size = max(1, elements * tp_group.size() // (self._vocab_size * len(shard_starts)))
        # The last chunk's logits are kept, since its backward pass comes first. So it is the first that may be short.
        ends = range(len(needed), 0, -chunk_size)[::-1]

        setting = SoftmaxSetting(self._options.temperature, tp_group, self._kernels)
        all_positions = []
        chunks = []
        for end in ends:
            local_positions = needed[max(end - chunk_size, 0) : end]
            positions = (shard_starts[:, None] + local_positions).flatten()
            all_positions.append(positions)
            score = _ChunkScorer(output_layer, weight, flat_ids[positions], setting)
            inputs = hidden.index_select(0, local_positions)
            chunks.append(score(inputs) if end == ends[-1] else checkpoint(score, inputs, use_reentrant=False))

        def as_rows(parts: tuple[Tensor, ...]) -> Tensor:
            """Return the chunks' values as [rows, length, count], with zeros where a token is not supervised."""
            values = torch.cat(parts)
            values = values.new_zeros(labels.numel(), values.size(1)).index_copy(0, torch.cat(all_positions), values)
            return torch.where(supervised[..., None], values.unflatten(0, (-1, len(labels))).transpose(0, 1), 0)

        entropy, log_probs = map(as_rows, zip(*chunks, strict=True))
        if self._options.entropy:
            self.outputs["entropy"] = entropy[..., 0]
        if self._options.tokens:
            self.outputs["token_log_probs"] = log_probs[..., 1:]
        return -log_probs[..., 0].contiguous()

    def _needed_positions(self, supervised: Tensor, shards: int) -> Tensor:
        """Return the positions at which any of the `shards` has a supervised token, and the first.

        Core's gradient hooks must run even if nothing is supervised. Without CP, the loader's mask spares a GPU wait.
        """
        rows = self._batch.rows
        mask = rows.columns.get("loss_mask") if rows else None
        if mask is None or mask.shape != supervised.shape:
            mask = supervised
        is_needed = (mask.cpu() != 0).t().reshape(shards, -1).any(0)
        is_needed[0] = True
        positions = is_needed.nonzero()[:, 0]
        return positions.pin_memory().to(supervised.device, non_blocking=True) if supervised.is_cuda else positions

    def _given_tokens(self, labels: Tensor) -> Tensor:
        """Return this CP rank's shard of the column that the objective names, as [rows, length / CP, count]."""
        name = self._options.tokens
        if not name:
            return labels.new_empty(*labels.shape, 0)
        rows = self._batch.rows
        column = rows.columns.get(name) if rows else None
        if not (rows and isinstance(column, Tensor) and column.shape[:-1] == rows.loss_mask.shape):
            raise MegaplugError(
                f"The objective scores the tokens in the column {name}, and the rows have none of the shape "
                "[rows, length, count]. Use a dataset that gives it, without Core's packing scheduler."
            )
        vocab_size = self._vocab_size
        if (column >= vocab_size).any():
            raise MegaplugError(f"The column {name} has a token beyond the model's {vocab_size:,}. Mend the dataset.")
        return shard(self._batch, column.to(labels))


@dataclass
class _ChunkScorer:
    """When the backward pass calls it again, it recomputes the logits, and reuses their softmax."""

    output_layer: Any
    weight: Tensor | None
    ids: Tensor
    setting: SoftmaxSetting
    softmax: Softmax | None = None

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits, _ = self.output_layer(hidden[:, None], weight=self.weight)
        logits = logits.squeeze(1)
        if self.softmax is None:
            self.softmax = compute_softmax(logits, self.ids, self.setting)
        return WithGradients.apply(logits, self.ids, self.softmax, self.setting)
