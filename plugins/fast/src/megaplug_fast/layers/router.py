"""Choose each token's experts: in one kernel where it knows the settings, and otherwise with Core's router."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megaplug_fast import upstream
from megaplug_fast.context import MicroBatch, micro_batch
from megaplug_fast.kernels.triton.balance import Balancing, balance
from megaplug_fast.kernels.triton.top_k import Scoring, Tallies
from megaplug_fast.ops import collectives
from megaplug_fast.ops.routing import Choice, route
from megaplug_fast.ops.weights import Dense

_LOGGED_AS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


class FusedRouter:
    """Rows that were merged each keep the auxiliary loss that they would have as micro-batches of their own."""

    def __init__(self, router: Any) -> None:
        config, self._router = router.config, router
        sigmoid, top_k = router.score_function == "sigmoid", router.topk
        normalized = top_k > 1 if sigmoid else not config.moe_router_pre_softmax
        self._scoring = Scoring(top_k, sigmoid, normalized, float(config.moe_router_topk_scaling_factor or 1))
        self._kind = router.routing_type if router.routing_type in _LOGGED_AS else ""
        coefficient, by_sequence = float(config.moe_aux_loss_coeff if self._kind else 0), self._kind == "seq_aux_loss"
        self._balancing = Balancing(top_k, coefficient, by_sequence, router.calculate_per_token_loss)
        self._shard = (router.tp_group.rank(), router.tp_group.size()) if config.sequence_parallel else (0, 1)

    def __call__(self, x: Tensor, batch: MicroBatch, padding: Tensor | None, packing: Any = None) -> Choice:
        """`padding` is [length, width], as the tokens of `x` lie."""
        router, learning = self._router, torch.is_grad_enabled()
        loads = router.local_tokens_per_expert if learning else None
        tallies, auxiliary = Tallies(None if padding is None else padding.contiguous(), loads), None
        if self._balancing.coefficient and learning and router.training:
            mine = batch.sequences.chunk(self._shard[1])[self._shard[0]]
            tallies = tallies._replace(sequences=mine, sequence_count=batch.merged * batch.width)
            auxiliary = partial(self._balance, batch.merged)
        return route(x, Dense(router.weight), upstream.expert_bias(router), self._scoring, tallies, auxiliary)

    def as_core(self, x: Tensor, padding: Tensor | None = None, packed_seq_params: Any = None, **unused: Any) -> Any:
        """Stands in for the `forward` of Core's router."""
        upstream.wait_for([self._router.weight])
        batch = micro_batch(packed_seq_params, (len(x) * self._shard[1], x.size(1)), self._router.cp_group, x.device)
        return as_maps(self(x.flatten(0, 1), batch, padding))

    def _balance(self, merged: int, counts: Tensor, sums: Tensor) -> Callable[[], Tensor]:
        router, across, group = self._router, self._kind == "global_aux_loss", self._router.tp_cp_group
        own = collectives.all_reduce(counts.clone() if across else counts, group)()
        if across:
            counts = collectives.all_reduce(counts, group := router.tp_dp_cp_group)()
        running = (router.global_tokens_per_expert, router.ga_steps) if across else None
        loss, grad = balance(counts, sums, own, merged, running, self._balancing)
        upstream.log_aux_loss(router, _LOGGED_AS[self._kind], loss, group, not across)
        return lambda: grad * upstream.aux_loss_scale()


class CoreRouter:
    def __init__(self, router: Any) -> None:
        self._router = router

    def __call__(self, x: Tensor, batch: MicroBatch, padding: Tensor | None, packing: Any) -> Choice:
        weights, chosen = self._router(x.unflatten(0, (-1, batch.width)), padding, packed_seq_params=packing)
        experts = (
            chosen.to(torch.uint8).topk(self._router.topk).indices if chosen.dtype == torch.bool else chosen.long()
        )
        counts = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, experts, True).sum(0)
        return Choice(experts, weights.gather(1, experts), counts)


def as_maps(choice: Choice) -> tuple[Tensor, Tensor]:
    """The weights and the chosen experts as Core's dispatchers take them, both [tokens, experts]."""
    experts, weights = choice.experts.long(), choice.weights.new_zeros(len(choice.experts), len(choice.counts))
    return weights.scatter(1, experts, choice.weights), torch.zeros_like(weights, dtype=torch.bool).scatter_(
        1, experts, True
    )
