"""Size one job in many layouts. Its config is built once, and each trial edits a copy."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.layout import Parallel
from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.types import Config
from core_hooks.check.layout.problems import has_sound_layout
from core_hooks.check.memory.estimate import fullest_gpu
from core_hooks.check.memory.job import Job, read_job
from core_hooks.check.speed.estimate import Assumptions
from core_hooks.config.components import Backends, Components, choose_backends
from core_hooks.config.speedups import choose_speedups
from core_hooks.plan.estimates import revising_memory, speed_of
from core_hooks.request.request import Request
from core_hooks.upstream.tree import is_section, read

type Settings = Mapping[str, Any]
"""Values by dotted key."""


@dataclass(frozen=True)
class Trial:
    settings: Settings
    """Those that differ from the job's own."""

    job: Job
    machine: Machine
    backends: Backends

    @cached_property
    def memory(self) -> dict[str, float]:
        return fullest_gpu(self.job)

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values())

    @cached_property
    def speed(self) -> float:
        return speed_of(self.job, self.machine, self.backends, Assumptions())


class Trials:
    def __init__(
        self, request: Request, machine: Machine, components: Components, config: Config, fixed: Collection[str]
    ) -> None:
        """`config` is as the overrides leave it. The keys in `fixed` keep its values."""
        self.request, self.machine, self.components, self.config = request, machine, components, config
        self.fixed = frozenset(fixed)
        self._chosen: dict[object, tuple[Backends, Settings] | None] = {}
        upstream.apply_precision(config)

    def changes(self, settings: Settings) -> dict[str, Any]:
        return {key: new for key, new in settings.items() if key not in self.fixed and read(self.config, key) != new}

    def edited(self, settings: Settings) -> Config:
        config = _copy(self.config)
        for key, value in self.changes(settings).items():
            section, name = key.split(".")
            setattr(getattr(config, section), name, value)
        return config

    def is_sound(self, settings: Settings, ranks: int) -> bool:
        """Whether it meets the layout rules."""
        config = self.edited(settings)
        try:
            if source := self.components.source:
                source.configure(config)
        except MegaplugError:
            return False
        # A dataset may change how the loss is averaged to allow a layout, and that changes what is learned.
        is_same = config.model.calculate_per_token_loss == self.config.model.calculate_per_token_loss
        is_asked_for = config.model.context_parallel_size == self.config.model.context_parallel_size
        return (is_same or is_asked_for) and has_sound_layout(config, ranks, self.components.provider)

    def run(self, settings: Settings, ranks: int) -> Trial | None:
        """For a sound layout. None if a component refuses it."""
        config = self.edited(settings)
        parallel = Parallel.of(config.model, ranks)
        config.data_parallel_size = parallel.dp
        if (chosen := self._choose(config, parallel)) is None:
            return None
        backends, selectors = chosen
        try:
            for choice in filter(None, (*backends.values(), self.components.dataset)):
                choice.record.configure(config)
        except MegaplugError:
            return None
        job = read_job(config, ranks, revising_memory(self.machine, config, backends), self.components.provider)
        return job and Trial({**self.changes(settings), **selectors}, job, self.machine, backends)

    def _choose(self, config: Config, parallel: Parallel) -> tuple[Backends, Settings] | None:
        """Choosing is the slowest part of a trial, so layouts that differ only by degree share the choice."""
        model = config.model
        has_room = (model.max_seqlen_per_dp_cp_rank or 0) * parallel.cp >= 2 * model.seq_length
        kind = replace(parallel, world=0, pp=min(parallel.pp, 2), ep=min(parallel.ep, 2))
        key = kind, has_room, config.optimizer.optimizer_cpu_offload, model.cuda_graph_impl
        if key not in self._chosen:
            self._chosen[key] = self._choose_anew(config)
        return self._chosen[key]

    def _choose_anew(self, config: Config) -> tuple[Backends, Settings] | None:
        """Also return `SLOT=auto` for each backend that the recipe names and that cannot run so."""
        request, machine, provider = self.request, self.machine, self.components.provider
        arguments, problems = (request, config, machine, provider, self.components.platform.record), Problems()
        backends = named = choose_backends(*arguments, problems, strict=True)
        if problems:
            backends = choose_backends(*arguments, problems := Problems(), strict=False)
        replaced = [slot for slot in backends if slot not in named]
        speedups, _ = choose_speedups(request, config, machine, provider, backends, problems, strict=True)
        if problems or any(map(request.selected, replaced)):
            return None
        return backends | speedups, dict.fromkeys(replaced, "auto")


def _copy(section: Any) -> Any:
    """Of the sections and their dictionaries. A deep copy takes fifty times as long."""
    other = copy.copy(section)
    for name, value in vars(section).items():
        if isinstance(value, dict):
            vars(other)[name] = dict(value)
        elif value is not None and not isinstance(value, int | float | str) and is_section(value):
            vars(other)[name] = _copy(value)
    return other
