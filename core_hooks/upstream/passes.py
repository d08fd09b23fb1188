"""Forward passes outside Bridge's schedule, which leave its loaders, counters and random state as they are."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from core_hooks.api.types import ForwardStep


@dataclass(frozen=True)
class Passes:
    state: Any
    model: list[Any]
    """This rank's chunks, in Core's wrappers."""

    def validate(self, step: ForwardStep) -> dict[str, Any] | None:
        """On the rows of the run's next validation. None if Bridge's time limit cut it short."""
        from megatron.bridge.training.eval import evaluate_and_print_results

        name = f"iteration {self.state.train_state.step}"
        with self.aside():
            _, batches, _ = self._iterators(self.state.train_state)
            return evaluate_and_print_results(self.state, name, step, batches, self.model, self.state.cfg.model)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        from megatron.bridge.training import train
        from megatron.bridge.training.setup import _preserve_rng_state

        config, counters = self.state.cfg, self.state.train_state
        with _preserve_rng_state(), contextlib.ExitStack() as stack:
            stack.callback(setattr, counters, "consumed_valid_samples", counters.consumed_valid_samples)
            sharded = train.uses_distributed_optimizer(config.optimizer)
            if train.should_disable_forward_pre_hook(
                config.ddp.use_megatron_fsdp, sharded, config.ddp.overlap_param_gather
            ):
                train.disable_forward_pre_hook(self.model, param_sync=False)
                stack.callback(train.enable_forward_pre_hook, self.model)
            yield

    def _iterators(self, counters: Any) -> tuple[Any, Any, Any]:
        """New ones for training, validation and test, which start at `counters` and read in this process."""
        from megatron.bridge.data.loaders import setup_data_iterators
        from megatron.bridge.data.utils import get_dataset_provider
        from megatron.bridge.training.gtp import get_data_distribution_group
        from megatron.bridge.training.setup import _bind_dataset_provider_context
        from megatron.bridge.training.utils.pg_utils import get_pg_collection

        config, groups, other_groups = self.state.cfg, get_pg_collection(self.model), self.state._eval_pgs
        provider = get_dataset_provider(config.dataset)
        with mock.patch.multiple(config.dataset, num_workers=0, persistent_workers=False):
            return setup_data_iterators(
                config,
                copy.copy(counters),
                len(self.model),
                _bind_dataset_provider_context(provider, tokenizer=self.state.tokenizer, pg_collection=groups),
                get_data_distribution_group(groups, config.model),
                eval_dp_group=other_groups and other_groups.dp,
            )
