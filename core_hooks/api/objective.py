"""The record of an objective."""

from collections.abc import Callable
from dataclasses import dataclass

from core_hooks.api.records import Record
from core_hooks.api.types import Loss


@dataclass(frozen=True, kw_only=True)
class Objective(Record):
    """What training minimises, chosen with `objective=NAME`."""

    build: Callable[[], Loss | None]
    """Return a function `(batch, log_probs)` that gives a micro-batch's summed loss and its metrics. If that is a
    dataclass, `objective.FIELD=VALUE` sets its fields. None is Bridge's own cross entropy."""

    dataset: str | None = None
    """The dataset source whose rows it needs. That replaces the recipe's, unless the user names one."""
