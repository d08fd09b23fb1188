"""The forward step that Bridge's loop calls for each micro-batch, as a sequence of stages.

| Stage   | What it does                                                  | Who does it                     |
|---------|---------------------------------------------------------------|---------------------------------|
| fetch   | takes the rows from the data loader                           | `fetch.py`                      |
| merge   | joins several micro-batches into one packed row               | nobody, or a speedup            |
| shard   | uploads this CP rank's tokens, and finds the samples' bounds  | Bridge, or a speedup            |
| forward | runs the model chunk                                          | Core, or a speedup              |
| head    | computes each token's cross entropy                           | Core, a speedup, or `head.py`   |
| loss    | reduces the tokens' losses to one number                      | Bridge, or the run's objective  |

Shard, forward and head happen inside Bridge's own step, where `upstream/step.py` hands them to the speedups.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from megatron.bridge.training.state import GlobalState
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor

from core_hooks.api.batch import Columns, Head, LossFunction, MicroBatch, Stages
from core_hooks.api.records import Speedup
from core_hooks.api.types import Config, ForwardStep
from core_hooks.step.fetch import Fetch
from core_hooks.step.merge import Merger
from core_hooks.step.meter import Meter
from core_hooks.step.objective import ObjectiveLoss
from core_hooks.upstream.step import replacing_stages


class Step:
    """It is called as Bridge's `forward_step` is. `bridge_step` is that function, or a script's own."""

    def __init__(
        self,
        bridge_step: ForwardStep,
        speedups: Sequence[Speedup] = (),
        objective: ObjectiveLoss | None = None,
        meter: Meter | None = None,
    ) -> None:
        self._bridge_step = bridge_step
        self._stages = _combined_stages(speedups)
        self._merger = Merger(self._stages.merge) if self._stages.merge else None
        self._objective = objective
        self._meter = meter

        # A script can put speedups around a step that already has an objective.
        self.has_objective = objective is not None or getattr(bridge_step, "has_objective", False)
        # Bridge asks this which ranks must advance their loaders in a step that it skips.
        self.reads_batch_on_skip = getattr(bridge_step, "reads_batch_on_skip", None)

        # A speedup's `wrap_step` goes around the stages after the merge, so that each call is a real forward pass.
        self._wrapped: ForwardStep = self._run_micro_batch
        for speedup in speedups:
            if speedup.wrap_step:
                self._wrapped = speedup.wrap_step(self._wrapped)

    def __call__(
        self, state: GlobalState, data_iterator: Any, model: Any, return_schedule_plan: bool = False
    ) -> tuple[Tensor, LossFunction]:
        if data_iterator is not None:
            # Core's wrapper of the loader has only `__next__`, and a `wrap_step` may need a real iterator.
            data_iterator = iter(data_iterator.__next__, None)
        if self._objective and self._objective.sample_mean:
            data_iterator = self._objective.sample_mean.prefetch(data_iterator, model)
        if self._merger is None or not model.training:
            return self._wrapped(state, data_iterator, model, return_schedule_plan)

        merged = self._merger.add(
            next(data_iterator), cast(Config, state.cfg), get_num_microbatches(), self.has_objective
        )
        if merged is None:
            return self._merger.empty_result()
        output, loss_function = self._wrapped(state, iter([merged]), model, return_schedule_plan)
        return output, partial(self._merger.run_loss, loss_function)

    def _run_micro_batch(
        self, state: Any, data_iterator: Iterator[Columns] | None, model: Any, return_schedule_plan: bool = False
    ) -> tuple[Tensor, LossFunction]:
        batch = MicroBatch(
            config=state.cfg,
            chunk=unwrap_model(model),
            schedule_config=get_model_config(model),
            micro_batches=get_num_microbatches(),
            has_objective=self.has_objective,
        )
        fetch = None if data_iterator is None else Fetch(data_iterator, batch)

        head = self._objective.head(batch, self._stages) if self._objective else None
        stages = replace(self._stages, head=lambda _: cast(Head, head)) if head else self._stages

        # A script's own step need not have the last parameter, since Core passes it only when it is True.
        optional = (True,) if return_schedule_plan else ()
        with replacing_stages(batch, stages):
            output, loss_function = self._bridge_step(state, fetch, model, *optional)

        if self._objective and batch.chunk.post_process:
            loss_function = self._objective.loss_function(batch, head)
        if not batch.checks_loss_for_nan:
            loss_function = _without_nan_check(loss_function)

        if self._meter:
            self._meter.count(batch, output)
        return output, loss_function

    def unmetered(self, *, with_objective: bool) -> ForwardStep:
        """Return the step for forward passes that are no part of the run's training or validation."""

        def step(state: GlobalState, data_iterator: Any, model: Any, return_schedule_plan: bool = False) -> Any:
            meter = self._meter
            objective = self._objective
            self._meter = None
            self._objective = objective if with_objective else None
            try:
                return self(state, data_iterator, model, return_schedule_plan)
            finally:
                self._meter = meter
                self._objective = objective

        return step


def _combined_stages(speedups: Sequence[Speedup]) -> Stages:
    """The plan has made sure that no two of the speedups replace the same stage."""
    replaced: dict[str, Any] = {}
    for speedup in speedups:
        replaced |= speedup.stages.replaced()
    return Stages(**replaced)


def _without_nan_check(loss_function: LossFunction) -> LossFunction:
    """A script's own loss function may have no such check, and then stays as it is."""
    if isinstance(loss_function, partial) and "check_for_nan_in_loss" in loss_function.keywords:
        return partial(loss_function, check_for_nan_in_loss=False)
    return loss_function
