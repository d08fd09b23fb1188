"""The loss stage of a run that has an objective, in the place of Bridge's masked cross entropy."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_hooks.api.batch import Columns, LossFunction, MicroBatch, Stages
from core_hooks.api.callback import require_free_name
from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Loss, Metric
from core_hooks.config.settings import head_options
from core_hooks.step.head import ObjectiveHead
from core_hooks.step.reference import Reference
from core_hooks.step.sample_mean import SampleMean
from core_hooks.step.samples import samples_of
from core_hooks.step.unshard import unshard
from core_hooks.upstream.step import check_loss


class ObjectiveLoss:
    def __init__(
        self, name: str, objective: Loss, reference: Reference | None = None, sample_mean: SampleMean | None = None
    ) -> None:
        self._name = name
        self._objective = objective
        self._reference = reference
        self.sample_mean = sample_mean
        self._metric_names: list[str] | None = None

    def head(self, batch: MicroBatch, stages: Stages) -> ObjectiveHead | None:
        """Return the head for this micro-batch, unless any head gives the objective what it needs."""
        options = head_options(self._objective)
        if not options:
            return None
        return ObjectiveHead(options, batch, stages.softmax(batch) if stages.softmax else None)

    def loss_function(self, batch: MicroBatch, head: ObjectiveHead | None) -> LossFunction:
        """Like Bridge's, it is a `partial` that has the loss mask as its first argument, and the checks as keywords."""
        assert batch.inputs
        # Core's packing scheduler gives the rows to only one TP rank, and the objective must see the same on all.
        has_columns = not batch.config.model.sequence_packing_scheduler
        columns = batch.fetched.columns if batch.fetched and has_columns else {}

        if self._reference and self._reference.noted is not None:
            # The reference is being scored, so the log-probabilities are kept and the objective does not run.
            loss = ObjectiveLoss(self._name, partial(self._reference.note, columns))
            return loss.loss_function(batch, head)
        if self._reference:
            columns = {**columns, "reference_log_probs": self._reference.log_probs(columns)}

        checks = batch.config.rerun_state_machine
        return partial(
            self._compute,
            batch.inputs.loss_mask,
            batch,
            columns,
            head.outputs if head else {},
            check_for_nan_in_loss=checks.check_for_nan_in_loss,
            check_for_spiky_loss=checks.check_for_spiky_loss,
        )

    def _compute(
        self,
        loss_mask: Any,
        batch: MicroBatch,
        columns: Columns,
        head_outputs: Mapping[str, Tensor],
        token_losses: Tensor,
        **checks: bool,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the summed loss, this rank's number of supervised tokens, and a [sum, count] for each metric."""
        assert batch.inputs and batch.inputs.labels is not None
        loss_mask = loss_mask.view_as(batch.inputs.labels).float()
        local_log_probs = torch.where(loss_mask != 0, -token_losses.view_as(loss_mask).float(), 0)
        whole_batch, log_probs = unshard(batch, columns, loss_mask, local_log_probs, head_outputs)

        total, metrics = self._validate(self._objective(whole_batch, log_probs), log_probs)
        check_loss(total, **checks)

        count = whole_batch["loss_mask"].sum()
        if self.sample_mean:
            count = torch.full_like(count, sum(1 for _ in samples_of(columns)))
        # Every CP rank has the whole sum, and Bridge adds up what the ranks report.
        cp_size = batch.chunk.pg_collection.cp.size()
        reported = {
            name: _sum_and_count(value, count) / cp_size for name, value in {"lm loss": total, **metrics}.items()
        }

        local_tokens = loss_mask.sum().int()
        scale = self.sample_mean.scale(local_tokens) if self.sample_mean else 1
        # The multiplication also makes a new tensor, which matters because Core scales the loss in place.
        return total * scale, local_tokens, reported

    def _validate(self, result: Any, log_probs: Tensor) -> tuple[Tensor, Mapping[str, Metric]]:
        """Check what the objective returned, and sort its metrics so that all ranks report them in one order."""
        match result:
            case (Tensor() as total, Mapping() as metrics) if total.dim() == 0:
                pass
            case _:
                raise self._error("must return the summed loss, as a tensor of one number, and a dictionary of metrics")
        if log_probs.requires_grad and not total.requires_grad:
            raise self._error("returned a loss without a gradient. Compute it from log_probs, without detaching them")
        for name, value in metrics.items():
            require_free_name(name)
            parts = value if isinstance(value, tuple) else [value]
            if any(torch.as_tensor(part).dim() for part in parts):
                raise self._error(f"gave the metric {name} as many numbers. Give their sum")

        names = sorted(metrics)
        if self._metric_names not in (None, names):
            raise self._error(f"gave the metrics {self._metric_names} and then {names}. Give the same ones every time")
        self._metric_names = names
        return total, {name: metrics[name] for name in names}

    def _error(self, text: str) -> MegaplugError:
        return MegaplugError(f"objective={self._name} {text}.")


def _sum_and_count(value: Metric, default_count: Tensor) -> Tensor:
    parts = value if isinstance(value, tuple) else (value, default_count)
    return torch.stack([torch.as_tensor(part).detach().to(default_count) for part in parts])
