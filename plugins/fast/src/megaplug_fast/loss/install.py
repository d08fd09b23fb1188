"""The speedup `fused_loss`: hand the model a processor that goes from hidden states straight to losses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.loss.chunked import Head, all_losses, supervised_losses
from megaplug_fast.rows import upload, watched


@dataclass
class _Step:
    """What the forward step knows and the model does not."""

    batches: list[dict[str, Any]]
    micro_batches: int
    ran_on: str | None = None


def install(chunk: Any) -> None:
    upstream.check()
    chunk.fused_loss = _Step([], 1)
    if chunk.post_process:
        upstream.check_output_layer(chunk)
        upstream.accumulate_tied_embedding_in_place(chunk)
        chunk.register_forward_pre_hook(_add_processor, with_kwargs=True)


def kernels(chunk: Any) -> list[str]:
    device = chunk.fused_loss.ran_on
    return [f"{'Triton' if device == 'cuda' else 'PyTorch'} cross entropy on supervised tokens"] if device else []


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    def with_fused_loss(state: Any, batches: Any, model: Any, *rest: Any) -> Any:
        known = upstream.unwrap(model).fused_loss
        known.batches, known.micro_batches = [], upstream.micro_batches()
        if state.cfg.model.context_parallel_size == 1 and not state.cfg.model.sequence_packing_scheduler:
            batches = watched(batches, known.batches.append)  # otherwise the mask is cut up on the device
        with upstream.mtp_losses_by(_mtp_losses):
            return step(state, batches, model, *rest)

    return with_fused_loss


def _add_processor(chunk: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    if (labels := options.get("labels")) is None:  # the caller wants logits
        return None
    mask = options.get("loss_mask")
    mask = (torch.ones_like(labels) if mask is None else mask).t().flatten().float()
    rows = _supervised_rows(chunk.fused_loss.batches, mask)
    if (packing := options.get("packed_seq_params")) and len(chunk.decoder.layers) and not chunk.config.mtp_num_layers:
        packing.supervised = chunk.decoder.layers[-1], rows
    return arguments, {**options, "output_processor": partial(_losses, chunk, mask, rows)}


def _losses(
    chunk: Any, mask: Tensor, rows: Tensor, *, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None,
    labels: Tensor, **unused: Any,
) -> Tensor:  # fmt: skip
    hidden, head = _whole_sequence(hidden_states, output_layer, output_weight)
    scales = None
    if torch.is_grad_enabled():
        scales = mask.index_select(0, rows) * upstream.loss_factor(chunk.config, mask, chunk.fused_loss.micro_batches)
    if hasattr(chunk, "fused_products") and len(head.weight) % 8 == 0:  # QuACK needs rows of whole 16 bytes
        head = replace(head, errors=chunk.fused_products.errors)
    chunk.fused_loss.ran_on = hidden.device.type
    losses = supervised_losses(hidden, labels.t().flatten(), head, rows, scales)
    return losses.view(-1, len(labels)).t().contiguous()


def _mtp_losses(layer: Any, weight: Tensor | None, hidden_states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    hidden, head = _whole_sequence(hidden_states, layer, weight)
    losses, best = all_losses(hidden, labels.t().flatten(), head)
    return losses.view(-1, len(labels)).t().contiguous(), best.view(-1, len(labels))


def _whole_sequence(hidden: Tensor, layer: Any, weight: Tensor | None) -> tuple[Tensor, Head]:
    weight, group = layer.weight if weight is None else weight, layer.tp_group
    upstream.wait_for([weight])
    if group.size() == 1:
        return hidden.flatten(0, 1), Head(weight, None)
    return upstream.to_all_tensor_ranks(hidden, layer).flatten(0, 1), Head(weight, group)


def _supervised_rows(batches: list[dict[str, Any]], mask: Tensor) -> Tensor:
    """From the loader's copy of the mask where there is one, since asking the device makes the host wait."""
    on_host = batches[-1].get("loss_mask") if batches else None
    if on_host is None or on_host.numel() != len(mask):
        return mask.nonzero()[:, 0]
    return upload(torch.from_numpy(on_host.cpu().numpy().T.ravel().nonzero()[0]), mask.device)
