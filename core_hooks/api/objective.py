"""The record of an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from core_hooks.api.records import Record, _nothing
from core_hooks.api.types import Config, Loss


@dataclass(frozen=True, kw_only=True)
class Objective(Record):
    """What training minimises, chosen with `objective=NAME`."""

    build: Callable[[], Loss | None]
    """Return a function `(batch, log_probs)` that gives a micro-batch's summed loss and its metrics. If that is a
    dataclass, `objective.FIELD=VALUE` sets its fields. None is Bridge's own cross entropy."""

    dataset: str | None = None
    """The dataset source whose rows it needs. That replaces the recipe's, unless the user names one."""

    configure: Callable[[Config], None] = _nothing
    """Set the config fields that it needs. Runs after the user's overrides."""

    per: Literal["token", "sample"] = "token"
    """What the summed loss is divided by: a step's supervised tokens, or its samples that have any."""

    reference: bool = False
    """Whether `batch` has `reference_log_probs`, which are `log_probs` under the run's starting weights."""
