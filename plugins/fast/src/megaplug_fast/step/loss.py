"""The head stage of `fused_loss`: go from hidden states straight to losses, without holding all the logits."""

from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from core_hooks import Chunk, MicroBatch, SoftmaxKernels, head_rows
from megaplug_fast import upstream
from megaplug_fast.branches import gemms
from megaplug_fast.ops.cross_entropy import losses_and_predictions, recomputed_losses, supervised_losses
from megaplug_fast.ops.gradients import add_row_gradients, dummy_gradient
from megaplug_fast.ops.output_head import Head
from megaplug_fast.rows import upload
from megaplug_fast.token_layout import attached_layout, token_layout

_EMBEDDING_PIECE = 8192
"""The embedding's gradient is summed in FP32, over this many tokens at a time."""

_HAS_RUN: WeakSet[Chunk] = WeakSet()
"""The manifest names the cross entropy kernel only for these chunks."""

_HAS_SERVED_OBJECTIVE: WeakSet[Chunk] = WeakSet()
"""The manifest names the softmax kernels only for these chunks."""


def install(chunk: Chunk) -> None:
    upstream.check()
    upstream.EMBEDDING_BACKWARD.replace(staticmethod(_embedding_backward))
    if chunk.post_process:
        upstream.check_output_layer(chunk)
        upstream.keep_tied_embedding_gradient(chunk)


def _embedding_backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
    """Add the gradient to the tokens' rows alone.

    Core's backward pass compiles a kernel for each length. For long rows it builds a gradient of the whole embedding.
    """
    (ids,) = ctx.saved_tensors
    pieces = (x.split(_EMBEDDING_PIECE) for x in (ids.flatten(), grad.flatten(0, -2)))
    for rows, terms in zip(*pieces, strict=True):
        add_row_gradients(ctx.weight, rows.long(), terms.float())
    return None, dummy_gradient(ctx.weight)


def kernels(chunk: Chunk) -> list[str]:
    names = ["Triton softmax with entropy"] if chunk in _HAS_SERVED_OBJECTIVE else []
    if chunk in _HAS_RUN:
        names.append(f"{'Triton' if _is_on_gpu(chunk) else 'PyTorch'} cross entropy on supervised tokens")
    return names


def softmax_kernels(batch: MicroBatch) -> SoftmaxKernels | None:
    if not (batch.chunk.post_process and _is_on_gpu(batch.chunk)):
        return None
    from megaplug_fast.kernels.triton import entropy

    _HAS_SERVED_OBJECTIVE.add(batch.chunk)
    return entropy


def _is_on_gpu(chunk: Chunk) -> bool:
    return any(parameter.is_cuda for parameter in chunk.parameters())


class FusedHead:
    """Its tokens are in the order of Core's hidden states: [length, rows], flattened."""

    def __init__(self, batch: MicroBatch) -> None:
        inputs = batch.inputs
        assert inputs and inputs.labels is not None
        loss_mask = torch.ones_like(inputs.labels) if inputs.loss_mask is None else inputs.loss_mask
        self._batch = batch
        self._loss_mask = loss_mask.t().flatten().float()
        self._supervised = self._find_supervised(inputs.packed_seq_params)

        # If only the head reads the last layer's output, that layer may skip the tokens that are not supervised.
        chunk = batch.chunk
        has_other_readers = chunk.config.mtp_num_layers or chunk.config.sequence_parallel
        if len(chunk.decoder.layers) and not has_other_readers and inputs.packed_seq_params:
            shape = (len(self._loss_mask), 1)
            layout = token_layout(inputs.packed_seq_params, shape, chunk.pg_collection.cp, self._loss_mask.device)
            layout.supervised = self._supervised

    def losses(self, hidden_states: Tensor, output_layer: Any, weight: Tensor | None, labels: Tensor) -> Tensor:
        batch = self._batch
        _HAS_RUN.add(batch.chunk)
        hidden, head = _gather(hidden_states, output_layer, weight)
        targets = labels.t().flatten()

        # QuACK needs each row of the logits to be a multiple of 16 bytes.
        fused_gemms = gemms.installed_on(batch.chunk)
        if fused_gemms and len(head.weight) % 8 == 0:
            head = replace(head, exponentials=fused_gemms.exponentials)

        if not torch.is_grad_enabled():
            losses = supervised_losses(hidden, targets, head, self._supervised, None)
        elif batch.has_objective:
            losses = recomputed_losses(hidden, targets, head, self._supervised)
        else:
            # Each loss's gradient is known already, so the forward pass computes the head's gradients too.
            loss_scale = upstream.loss_scale(batch.schedule_config, self._loss_mask, batch.micro_batches)
            gradients = self._loss_mask.index_select(0, self._supervised) * loss_scale
            losses = supervised_losses(hidden, targets, head, self._supervised, gradients)
        return losses.view(-1, len(labels)).t().contiguous()

    def mtp_losses(
        self, hidden_states: Tensor, output_layer: Any, weight: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden, head = _gather(hidden_states, output_layer, weight)
        losses, predictions = losses_and_predictions(hidden, labels.t().flatten(), head)
        return losses.view(-1, len(labels)).t().contiguous(), predictions.view(-1, len(labels))

    def _find_supervised(self, packing: Any) -> Tensor:
        """Return the indices of the supervised tokens.

        Asking the GPU makes the CPU wait. So they come from the loader's mask. Under CP that takes `host_batch`, whose
        layout says which of its tokens this rank has.
        """
        rows = self._batch.rows
        cpu_mask = rows.columns.get("loss_mask") if rows else None
        mask = None if cpu_mask is None else cpu_mask.cpu().numpy().T.ravel()
        if mask is not None and len(mask) > len(self._loss_mask) and (layout := attached_layout(packing)):
            mask = mask[layout.local_positions]
        if mask is None or len(mask) != len(self._loss_mask):
            return self._loss_mask.nonzero()[:, 0]
        return upload(torch.from_numpy(mask.nonzero()[0]), self._loss_mask.device)


def _gather(hidden_states: Tensor, output_layer: Any, weight: Tensor | None) -> tuple[Tensor, Head]:
    """Return the hidden states of all the TP ranks as [tokens, hidden size], and this rank's shard of the head."""
    if weight is None:
        weight = output_layer.weight
    upstream.wait_for_parameters([weight])

    tp_group = output_layer.tp_group if output_layer.tp_group.size() > 1 else None
    if tp_group is not None:
        hidden_states = upstream.gather_for_head(hidden_states, output_layer)

    rows = head_rows(output_layer)
    head = Head(weight, tp_group, tokens=hidden_states[..., 0].numel(), vocabulary=rows.vocabulary)
    if rows.trained:
        rows.trained()
        # With `mtp_detach_heads`, MTP gets a detached weight, and must not train the token rows either.
        if isinstance(weight, torch.nn.Parameter):
            head = replace(head, token_rows=rows.trained)
    return hidden_states.flatten(0, 1), head
