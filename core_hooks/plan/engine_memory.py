"""Add an inference engine to the memory estimate of a run that generates answers."""

from collections.abc import Mapping

from core_hooks.api.footprint import Footprint
from core_hooks.api.generator import EngineMemory
from core_hooks.api.machine import Machine
from core_hooks.api.types import Config
from core_hooks.config.components import Components
from core_hooks.config.settings import build_settings
from core_hooks.estimate.memory.activations import ReviseFootprint
from core_hooks.estimate.memory.parameters import count_parameters
from core_hooks.request.request import Request


def engine_memory(request: Request, config: Config, components: Components, machine: Machine) -> EngineMemory | None:
    """Return what the run's engines hold on each GPU, or None if there is none to size. One is awake at a time."""
    size_of = components.generator.record.memory if components.generator and machine.hardware.is_gpu else None
    parameters = count_parameters(config, components.provider) if size_of else None
    if not (size_of and parameters):
        return None
    other_models = getattr(build_settings(request, components).objective, "other_models", lambda parameters: ())
    engines = [size_of(config, count, machine.hardware) for count in (parameters, *other_models(parameters))]
    asleep = sum(engine.asleep for engine in engines)
    return EngineMemory(awake=asleep + max(engine.awake - engine.asleep for engine in engines), asleep=asleep)


def beyond_training_peak(engine: EngineMemory, parts: Mapping[str, float], revise: ReviseFootprint) -> float:
    """The engine sleeps during a training step. When it wakes, it takes the place of the step's temporary tensors."""
    return max(engine.asleep, engine.awake - freed_between_steps(parts, revise))


def freed_between_steps(parts: Mapping[str, float], revise: ReviseFootprint) -> float:
    # A pool that holds the activations, as that of CUDA graphs does, stays reserved between the steps.
    is_pooled = revise(Footprint("backward", 1, working={"layers": 1})).kept
    return parts["logits"] + parts["other"] + (0 if is_pooled else parts["activations"])
