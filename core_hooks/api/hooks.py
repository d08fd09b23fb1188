"""The hooks. Each takes no arguments, and returns or yields records."""

from collections.abc import Iterable

import pluggy

from core_hooks.api.objective import Objective
from core_hooks.api.records import (
    AttentionBackend,
    CallbackProvider,
    Command,
    DatasetSource,
    Dispatcher,
    Gpu,
    ModelProvider,
    Platform,
    Recipe,
    Speedup,
    WeightFormat,
)

PROJECT = "megaplug"

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def megaplug_model_providers() -> Iterable[ModelProvider]:
    """Architectures."""
    return ()


@hookspec
def megaplug_attention_backends() -> Iterable[AttentionBackend]:
    """Softmax, GDN and Mamba kernels."""
    return ()


@hookspec
def megaplug_dispatchers() -> Iterable[Dispatcher]:
    """MoE token dispatchers."""
    return ()


@hookspec
def megaplug_speedups() -> Iterable[Speedup]:
    """Faster ways to compute the same step."""
    return ()


@hookspec
def megaplug_weight_formats() -> Iterable[WeightFormat]:
    """Smaller forms for frozen weights."""
    return ()


@hookspec
def megaplug_dataset_sources() -> Iterable[DatasetSource]:
    """Kinds of training data."""
    return ()


@hookspec
def megaplug_recipes() -> Iterable[Recipe]:
    """Training configurations."""
    return ()


@hookspec
def megaplug_platforms() -> Iterable[Platform]:
    """Places where Megatron can run."""
    return ()


@hookspec
def megaplug_commands() -> Iterable[Command]:
    """Verbs of the `megaplug` command."""
    return ()


@hookspec
def megaplug_objectives() -> Iterable[Objective]:
    """Losses."""
    return ()


@hookspec
def megaplug_callbacks() -> Iterable[CallbackProvider]:
    """Things that follow a run."""
    return ()


@hookspec
def megaplug_hardware() -> Iterable[Gpu]:
    """Kinds of GPU."""
    return ()
