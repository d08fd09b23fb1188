"""Bring tokens to their experts and back. The layer's dispatcher is the transport wherever there is one to use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.layers.base import Call
from megaplug_fast.layers.router import as_maps
from megaplug_fast.ops import collectives
from megaplug_fast.ops.feed_forward import FeedForward
from megaplug_fast.ops.permutation import Copies, collect, spread
from megaplug_fast.ops.projection import Output
from megaplug_fast.ops.routing import Choice
from megaplug_fast.rows import upload


class Trip(NamedTuple):
    """One pass through the experts of one layer."""

    moe: Any
    experts: Callable[[Schedule, int], FeedForward]
    """This rank's experts, for a schedule and the rows that each input stands for."""
    shared: Callable[[], Tensor]
    """Adds the shared expert to the residual. It is called where it best fills a wait."""
    call: Call


type Dispatch = Callable[[Tensor, Choice, Trip], Tensor]


def dispatch_for(moe: Any) -> Dispatch:
    kind = upstream.stock_dispatcher(moe.token_dispatcher)
    if kind and moe.ep_group.size() == 1:
        moe.token_dispatcher = None  # so that nothing reports it as having run
        return _locally
    return _by_all_to_all if kind == "alltoall" else _by_any_dispatcher


def _by_expert(choice: Choice) -> Tensor:
    return choice.experts.flatten().sort(stable=True).indices


def _locally(x: Tensor, choice: Choice, trip: Trip) -> Tensor:
    """The products read each token where it lies, and the host never learns a count."""
    schedule = Schedule.of(choice.counts[None], choice.experts.numel(), _by_expert(choice))
    return trip.experts(schedule, choice.experts.size(1))(x, choice.weights.flatten(), trip.shared(), trip.call.use)


def _by_all_to_all(x: Tensor, choice: Choice, trip: Trip) -> Tensor:
    """The dispatcher only sends. What arrives is not sorted again, since the products read it where it lies."""
    dispatcher, group = trip.moe.token_dispatcher, trip.moe.ep_group
    counts = collectives.all_gather(choice.counts[None], group)().unflatten(1, (group.size(), -1))
    on_host, copied = counts.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    copies = Copies.of(order := _by_expert(choice), choice.experts.size(1))
    outgoing = spread(x, copies), choice.weights.flatten().index_select(0, order)
    residual = trip.shared()
    copied.synchronize()
    splits = on_host.numpy().astype(int).sum(2)
    upstream.set_splits(dispatcher, splits[group.rank()].tolist(), splits[:, group.rank()].tolist())
    rows, weights = dispatcher.token_dispatch(*outgoing)
    del outgoing
    results = trip.experts(Schedule.of(counts[:, group.rank()], len(rows)), 1)(rows, weights, None, trip.call.use)
    return collect(dispatcher.token_combine(results), copies, residual)


def _by_any_dispatcher(x: Tensor, choice: Choice, trip: Trip) -> Tensor:
    """Every step of Core's interface runs. Its backward pass might read the results, so they are always made."""
    moe, dispatcher, call = trip.moe, trip.moe.token_dispatcher, trip.call
    stream = dispatcher.wrap_layer_input(x.unflatten(0, (-1, call.batch.width)))
    outgoing = moe.preprocess(stream, *as_maps(choice), call.padding_mask, packed_seq_params=call.packed_seq_params)
    residual = trip.shared()
    rows, counts, weights = dispatcher.dispatch_postprocess(*moe.dispatch(*outgoing))
    del outgoing
    schedule = Schedule.of((counts if counts.is_cuda else upload(counts, x.device))[None], len(rows))
    results = trip.experts(schedule, 1)(rows.contiguous(), weights.contiguous(), None, Output.NEW)
    combined = dispatcher.combine_postprocess(moe.combine(dispatcher.combine_preprocess(results)))
    return residual + dispatcher.finalize_layer_output(combined).view_as(residual)
