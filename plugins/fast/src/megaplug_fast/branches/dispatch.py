"""Bring tokens to their experts and back. Under expert parallelism, the layer's own dispatcher does the sending."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megaplug_fast import upstream
from megaplug_fast.branches.base import LayerInputs, Runner
from megaplug_fast.branches.router import probs_and_routing_map
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.ops import collectives
from megaplug_fast.ops.linear import linear
from megaplug_fast.ops.permutation import Permutation, permute, unpermute
from megaplug_fast.ops.projection import Output, Projection
from megaplug_fast.ops.routing import Routing
from megaplug_fast.rows import upload


class RunExperts(Protocol):
    def __call__(
        self, schedule: Schedule, top_k: int, x: Tensor, probs: Tensor, residual: Tensor | None, use: Output, /
    ) -> Tensor:
        """Run this rank's experts. `top_k` of them read each row of `x`, and their outputs are summed into one row."""


class LatentProjections(NamedTuple):
    """In a latent MoE, tokens are projected down before the dispatch, and up again after the combine."""

    down: Projection
    up: Projection


@dataclass(frozen=True)
class DispatchContext:
    """What one pass through one layer's experts needs, beside the tokens and their routing."""

    moe: Any
    """Megatron's `MoELayer`."""
    experts: RunExperts
    shared_expert: Callable[[Tensor, Tensor, Output], Tensor]
    latent: LatentProjections | None
    skips_spare_rows: bool
    """See `Trip`."""
    use: Output

    @property
    def experts_use(self) -> Output:
        """The wgrad of the projection up reads the experts' output, so then even a recomputation makes it."""
        if self.latent is None:
            return self.use
        is_unread = self.use is Output.UNREAD and not self.latent.up.trainable
        return Output.UNREAD if is_unread else Output.NEW

    def add_shared_expert(self, x: Tensor, residual: Tensor) -> Tensor:
        """Return the residual plus any shared expert's output. Call it where the GPU would otherwise be idle."""
        return self.shared_expert(x, residual, self.use)

    def project_down(self, x: Tensor) -> Tensor:
        """Return the tokens as the routed experts read them."""
        return x if self.latent is None else linear(x, self.latent.down)

    def add_routed(self, combine: Callable[[Tensor | None], Tensor], residual: Tensor) -> Tensor:
        """Return the layer's output. `combine` sums each token's routed outputs onto the tensor given, if any."""
        if self.latent is None:
            return combine(residual)
        return linear(combine(None), self.latent.up, residual, self.use)


type Dispatch = Callable[[Tensor, Tensor, Routing, DispatchContext, Runner], Tensor]
"""A function from the normed tokens and the residual to the layer's output, all [tokens, hidden size]."""


def choose_dispatch(moe: Any) -> Dispatch | None:
    """Return None where `without_dispatcher` serves."""
    if moe.token_dispatcher is None:
        # An earlier call for this layer has removed it.
        return None
    megatron_kind = upstream.plain_dispatcher_kind(moe.token_dispatcher)
    if megatron_kind and moe.ep_group.size() == 1:
        # The dispatcher will never be called, so nothing should report it as having run.
        moe.token_dispatcher = None
        return None
    return _with_all_to_all if megatron_kind == "alltoall" else _with_any_dispatcher


def _argsort_by_expert(routing: Routing) -> Tensor:
    """Return the indices token * top_k + j of all routed copies, sorted by expert."""
    return routing.experts.flatten().sort(stable=True).indices


def without_dispatcher(x: Tensor, residual: Tensor, routing: Routing, context: DispatchContext) -> Tensor:
    """At EP 1 the grouped GEMMs read each token in place. Nothing is permuted, and the CPU never needs a count."""
    top_k = routing.experts.size(1)
    schedule = Schedule.build(routing.tokens_per_expert[None], routing.experts.numel(), _argsort_by_expert(routing))
    experts = partial(context.experts, schedule, top_k, context.project_down(x), routing.probs.flatten())
    return context.add_routed(lambda base: experts(base, context.experts_use), context.add_shared_expert(x, residual))


class _Trip:
    """Megatron's all-to-all dispatcher only sends. The grouped GEMMs read what arrives without a second sort."""

    def __init__(self, routing: Routing, context: DispatchContext) -> None:
        self._context = context
        self.group: ProcessGroup = context.moe.ep_group
        self.is_unread = context.experts_use is Output.UNREAD
        self.skips_spare_rows = context.skips_spare_rows
        gathered = collectives.all_gather(routing.tokens_per_expert[None], self.group)()
        self._counts = gathered.unflatten(1, (self.group.size(), -1))
        """This is [sending rank, receiving rank, local experts]."""
        # The CPU sleeps on this event. If it spun, it would use up its share of a core that has other work.
        self._counts_copied = torch.cuda.Event(blocking=True)

    def fetch_counts(self) -> None:
        self._cpu_counts = self._counts.to("cpu", non_blocking=True)
        self._counts_copied.record()

    def splits(self) -> tuple[list[int], list[int]]:
        self._counts_copied.synchronize()
        splits = self._cpu_counts.numpy().astype(int).sum(2)
        rank = self.group.rank()
        return splits[rank].tolist(), splits[:, rank].tolist()

    def run_experts(self, tokens: Tensor, probs: Tensor, first_row: int = 0) -> Tensor:
        schedule = Schedule.build(self._counts[:, self.group.rank()], len(tokens), first_row=first_row)
        return self._context.experts(schedule, 1, tokens, probs, None, self._context.experts_use)

    def through_dispatcher(self, outgoing: list[Tensor]) -> Tensor:
        dispatcher = self._context.moe.token_dispatcher
        upstream.set_splits(dispatcher, *self.splits())
        received = dispatcher.token_dispatch(*outgoing)
        outgoing.clear()
        return dispatcher.token_combine(self.run_experts(*received))


def _with_all_to_all(x: Tensor, residual: Tensor, routing: Routing, context: DispatchContext, runner: Runner) -> Tensor:
    trip = _Trip(routing, context)
    runner.on_cpu(trip.fetch_counts)
    # The all-to-all needs its split sizes on the CPU. This work keeps the GPU busy while the CPU waits for them.
    order = _argsort_by_expert(routing)
    permutation = Permutation.from_order(order, routing.experts.size(1))
    outgoing = [permute(context.project_down(x), permutation), routing.probs.flatten().index_select(0, order)]
    residual = context.add_shared_expert(x, residual)
    return context.add_routed(partial(unpermute, runner.visit_experts(trip, outgoing), permutation), residual)


def _with_any_dispatcher(
    x: Tensor, residual: Tensor, routing: Routing, context: DispatchContext, runner: Runner
) -> Tensor:
    return runner.eagerly(_through_every_stage, x, residual, routing, context)


def _through_every_stage(
    inputs: LayerInputs, x: Tensor, residual: Tensor, routing: Routing, context: DispatchContext
) -> Tensor:
    """Run every stage of Megatron's dispatcher interface."""
    moe = context.moe
    dispatcher = moe.token_dispatcher
    hidden_states = dispatcher.wrap_layer_input(x.unflatten(0, (-1, inputs.batch.batch_size)))
    # In a latent MoE, this also projects the tokens down.
    outgoing = moe.preprocess(
        hidden_states, *probs_and_routing_map(routing), inputs.padding_mask, packed_seq_params=inputs.packed_seq_params
    )
    residual = context.add_shared_expert(x, residual)
    received, counts, probs = dispatcher.dispatch_postprocess(*moe.dispatch(*outgoing))
    del outgoing
    schedule = Schedule.build((counts if counts.is_cuda else upload(counts, x.device))[None], len(received))
    # An unknown dispatcher's backward pass might read the experts' output, so even a recomputation makes it.
    expert_output = context.experts(schedule, 1, received.contiguous(), probs.contiguous(), None, Output.NEW)
    combined = dispatcher.combine_postprocess(moe.combine(dispatcher.combine_preprocess(expert_output)))
    routed = dispatcher.finalize_layer_output(combined).view(len(residual), -1)
    return context.add_routed(lambda base: routed if base is None else base + routed, residual)
