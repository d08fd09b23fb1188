"""The forward stage of `shared_prefixes`: the decoder gets one copy of each prefix that several samples begin with.

In a causal model, those copies have equal hidden states in every layer. So the norms and GEMMs need only one of them.
Attention and GDN still get the whole row, and the decoder's output is expanded to it again.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor

from core_hooks import Chunk, MicroBatch, ModelInputs
from megaplug_fast.graphs import upstream
from megaplug_fast.graphs.layers import FusedLayers
from megaplug_fast.install.forward import is_only_for_megatron
from megaplug_fast.ops.sharing import Sharing
from megaplug_fast.prefixes import representatives
from megaplug_fast.token_layout import TokenLayout, attached_layout

_MIN_SAVING = 0.08
"""The copies to and from the whole row cost about half this share of a layer's time."""

_HAS_RUN: WeakSet[Chunk] = WeakSet()


def install(chunk: Chunk) -> None:
    upstream.check()


def kernels(chunk: Chunk) -> list[str]:
    return ["Triton row copies"] if chunk in _HAS_RUN else []


def forward(batch: MicroBatch, run_model: Callable[[ModelInputs], Tensor]) -> Tensor:
    inputs = batch.inputs
    assert inputs
    chunk = batch.chunk
    layout = attached_layout(inputs.packed_seq_params)
    # A hook on a layer expects the whole row. So does Megatron's own branch, with which a first pass may compare.
    if layout is None or upstream.has_foreign_hooks(chunk.decoder) or not FusedLayers(chunk).is_whole:
        return run_model(inputs)
    sharing = _find_sharing(batch, layout)
    if sharing is None:
        return run_model(inputs)
    _HAS_RUN.add(chunk)
    with upstream.replacing_decoder_forward(chunk, partial(_run_decoder, chunk.decoder.forward, layout, sharing)):
        return run_model(inputs)


def _find_sharing(batch: MicroBatch, layout: TokenLayout) -> Sharing | None:
    rows = batch.rows
    if rows is None or rows.padding_mask is None:
        return None
    # An attention kernel may skip padding, so that must never stand in for a real token with the same id.
    tokens = np.where(rows.padding_mask.cpu().numpy(), -1, rows.columns["tokens"].cpu().numpy()).ravel()
    chosen = representatives(tokens, layout.row.cpu_cu_seqlens.numpy())
    if np.mean(chosen != np.arange(len(chosen))) < _MIN_SAVING:
        return None
    return Sharing.of(chosen, layout.device)


def _run_decoder(
    decoder_forward: Callable[..., Tensor], layout: TokenLayout, sharing: Sharing, hidden_states: Any, **keywords: Any
) -> Tensor:
    """`hidden_states` is [tokens, 1, hidden size]."""
    if is_only_for_megatron(keywords):
        return decoder_forward(hidden_states, **keywords)
    # MTP's layers get the original, since they come after the decoder and have the whole row.
    packing = copy.copy(keywords["packed_seq_params"])
    layout.with_sharing(sharing).attach(packing)
    (distinct,) = sharing.compact(hidden_states)
    (output,) = sharing.expand(decoder_forward(distinct, **keywords | {"packed_seq_params": packing}))
    return output
