"""Put a run's backends and speedups into the forward step, the model and the optimizer."""

from collections.abc import Iterator
from functools import wraps

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import Dispatcher, Speedup
from core_hooks.api.types import Chunk, ForwardStep, Optimizer
from core_hooks.config.components import Backends
from core_hooks.plan.plan import Plan
from core_hooks.training.objective import with_objective
from core_hooks.training.reference import Reference
from core_hooks.training.sample_mean import SampleMean


def objective_step(
    plan: Plan, step: ForwardStep, reference: Reference | None = None, mean: SampleMean | None = None
) -> ForwardStep:
    """The objective goes inside the speedups, so that it sees the micro-batch that the model does."""
    if not plan.settings.objective:
        return step
    return with_objective(step, plan.components.objective.record.name, plan.settings.objective, reference, mean)


def into_step(backends: Backends, step: ForwardStep) -> ForwardStep:
    for speedup in _speedups(backends):
        if speedup.wrap_step:
            step = wraps(step)(speedup.wrap_step(step))  # Bridge and the speedups read attributes of the step
    return step


def into_model(backends: Backends, chunks: list[Chunk]) -> None:
    for slot, choice in backends.items():
        backend = choice.record
        for chunk in chunks:
            names = [name for name, _ in chunk.named_parameters()]
            if isinstance(backend, Dispatcher) and backend.factory:
                upstream.replace_dispatchers(chunk, backend.factory)
            backend.install(chunk)
            if changed := {name for name, _ in chunk.named_parameters()}.symmetric_difference(names):
                raise MegaplugError(
                    f"{slot}={backend.name} changed the model's parameters ({min(changed)}), so plain Bridge could "
                    "not read the checkpoints. Its install function must keep them as they are."
                )


def into_optimizer(backends: Backends, optimizer: Optimizer) -> None:
    for speedup in _speedups(backends):
        speedup.install_optimizer(optimizer)


def _speedups(backends: Backends) -> Iterator[Speedup]:
    return (choice.record for choice in backends.values() if isinstance(choice.record, Speedup))
