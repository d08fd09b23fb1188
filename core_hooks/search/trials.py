"""Estimate one job in many layouts. Its config is built once, and each trial edits a copy."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.generator import EngineMemory
from core_hooks.api.layout import Parallel
from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.types import Config
from core_hooks.check.layout.problems import is_valid_layout
from core_hooks.check.values import value_problems
from core_hooks.config.components import Backends, Components, choose_backends
from core_hooks.config.offload import OFFLOAD_SLOT, choose_offload
from core_hooks.config.speedups import choose_speedups
from core_hooks.estimate.components import estimate_speed, memory_reviser
from core_hooks.estimate.job import Job, read_job
from core_hooks.estimate.memory.estimate import peak_gib_by_part
from core_hooks.estimate.speed.estimate import Assumptions
from core_hooks.plan.base_weights import choose_base_weights
from core_hooks.plan.engine_memory import beyond_training_peak, engine_memory
from core_hooks.request.request import Request
from core_hooks.search.lengths import RowContents
from core_hooks.upstream.tree import is_section, read

type Settings = Mapping[str, Any]
"""Maps dotted config keys, and the selector `offload`, to their values."""


@dataclass(frozen=True)
class Trial:
    """The job under one choice of settings. Its estimates are computed on first use."""

    settings: Settings
    """Only the settings that differ from the job's own are listed."""

    job: Job
    machine: Machine
    backends: Backends
    assumptions: Assumptions
    engine: EngineMemory | None = None

    @property
    def tokens(self) -> float:
        """The number of tokens in one rank's micro-batch."""
        return self.job.activations.tokens

    @cached_property
    def memory(self) -> dict[str, float]:
        parts = peak_gib_by_part(self.job)
        if self.engine:
            parts["engine"] = beyond_training_peak(self.engine, parts, self.job.activations.revise)
        return parts

    @property
    def memory_gib(self) -> float:
        return sum(self.memory.values())

    @cached_property
    def speed(self) -> float:
        return estimate_speed(self.job, self.machine, self.backends, self.assumptions)


@dataclass(frozen=True)
class _BackendChoice:
    backends: Backends
    selectors: Settings
    """This has `SLOT=auto` for each backend that the recipe names and that cannot run in the layout."""


class Trials:
    """Makes the trials of one job. `config` has the user's overrides, and the keys in `fixed` keep their values."""

    def __init__(
        self,
        request: Request,
        machine: Machine,
        components: Components,
        config: Config,
        fixed: Collection[str],
        rows: RowContents,
    ) -> None:
        self.request = request
        self.machine = machine
        self.components = components
        self.config = config
        self.fixed = frozenset(fixed)
        self.rows = rows
        self._backend_choices: dict[object, _BackendChoice | None] = {}
        upstream.apply_precision(config)
        self._copy_config: Callable[[], Config] = _make_copier(config)
        configured = self._copy_config()
        self._configure_components(configured, {})
        self._uses_per_token_loss = configured.model.calculate_per_token_loss
        self.engine = engine_memory(request, configured, components, self.machine)

    def with_job(self, request: Request, config: Config) -> "Trials":
        """Return the trials of a changed job, with the same machine, components, fixed keys and data."""
        return Trials(request, self.machine, self.components, config, self.fixed, self.rows)

    def changes(self, settings: Settings) -> dict[str, Any]:
        """Return the settings that are not fixed and that differ from the job's own."""
        return {key: new for key, new in settings.items() if key not in self.fixed and self._own(key) != new}

    def _own(self, key: str) -> Any:
        return self.request.selected(key) if key == OFFLOAD_SLOT else read(self.config, key)

    def edited_config(self, settings: Settings) -> Config:
        config = self._copy_config()
        for key, value in self.changes(settings).items():
            if key != OFFLOAD_SLOT:
                section, name = key.split(".")
                setattr(getattr(config, section), name, value)
        return config

    def is_valid(self, settings: Settings, ranks: int) -> bool:
        """Whether the job meets the layout rules under these settings."""
        config = self.edited_config(settings)
        if self._configure_components(config, {}) or self._changes_loss_averaging(config):
            return False
        return is_valid_layout(config, ranks, self.components.provider)

    def problems(self, settings: Settings, ranks: int) -> list[str]:
        """Explain why these settings are invalid, or why a component refuses them."""
        config = self.edited_config(settings)
        problems = self._configure_components(config, {}) + value_problems(config, ranks, self.components.provider)
        if self._changes_loss_averaging(config):
            problems.append("CP would change how the loss is averaged. Set model.calculate_per_token_loss=true.")
        choice = None if problems else self._choose_backends(config, problems)
        try:
            choose_offload(self.request, config, self._own(OFFLOAD_SLOT), choice.backends if choice else {})
        except MegaplugError as error:
            problems.append(str(error))
        return problems

    def estimate(self, settings: Settings, ranks: int) -> Trial | None:
        """Return the trial of valid settings, or None if a component refuses them."""
        config = self.edited_config(settings)
        parallel = Parallel.of(config.model, ranks)
        config.data_parallel_size = parallel.dp
        choice = self._choose_backends_cached(config, parallel)
        if choice is None:
            return None
        offload = self.changes(settings).get(OFFLOAD_SLOT, self._own(OFFLOAD_SLOT))
        try:
            backends = {**choice.backends, **choose_offload(self.request, config, offload, choice.backends)}
        except MegaplugError:
            return None
        if self._configure_components(config, backends):
            return None
        revise = memory_reviser(self.machine, config, backends)
        job = read_job(config, ranks, revise, self.components.provider)
        if job is None:
            return None
        changes = {**self.changes(settings), **choice.selectors}
        return Trial(changes, job, self.machine, backends, self.rows.assumptions, self.engine)

    def _changes_loss_averaging(self, config: Config) -> bool:
        """Whether the dataset switched the loss averaging to allow this layout, which would change convergence."""
        return config.model.calculate_per_token_loss != self._uses_per_token_loss

    def _configure_components(self, config: Config, backends: Backends) -> Problems:
        """Let the components edit the config, and return the refusal if one of them refuses it."""
        problems = Problems()
        with problems.collect():
            for backend in backends.values():
                backend.record.configure(config)
            if self.components.source:
                self.components.source.configure(config)
            self.components.objective.record.configure(config)
        return problems

    def _choose_backends_cached(self, config: Config, parallel: Parallel) -> _BackendChoice | None:
        """Share one choice among layouts that differ only in degree, since choosing is the slowest part of a trial."""
        model = config.model
        budget_holds_two_rows = (model.max_seqlen_per_dp_cp_rank or 0) * parallel.cp >= 2 * model.seq_length
        layout_kind = replace(parallel, world=0, pp=min(parallel.pp, 2), ep=min(parallel.ep, 2))
        key = (layout_kind, budget_holds_two_rows, config.optimizer.optimizer_cpu_offload, model.cuda_graph_impl)
        if key not in self._backend_choices:
            self._backend_choices[key] = self._choose_backends(config, Problems())
        return self._backend_choices[key]

    def _choose_backends(self, config: Config, problems: list[str]) -> _BackendChoice | None:
        """Choose the backends and the speedups. If that fails, add the reasons to `problems` and return None."""
        request = self.request
        machine = self.machine
        provider = self.components.provider
        platform = self.components.platform.record
        strict_problems = Problems()
        strict_backends = choose_backends(request, config, machine, provider, platform, strict_problems, strict=True)

        # `auto` may replace a backend that the recipe names, but not one that the user names.
        other_problems = Problems()
        backends = strict_backends
        if strict_problems:
            backends = choose_backends(request, config, machine, provider, platform, other_problems, strict=False)
        replaced_slots = [slot for slot in backends if slot not in strict_backends]

        speedups, _ = choose_speedups(request, config, machine, provider, backends, other_problems, strict=True)
        with other_problems.collect():
            has_generator = self.components.generator is not None
            speedups |= choose_base_weights(request, config, machine, speedups, has_generator=has_generator)
        if other_problems or any(request.selected(slot) for slot in replaced_slots):
            problems.extend(other_problems or strict_problems)
            return None
        return _BackendChoice(backends | speedups, dict.fromkeys(replaced_slots, "auto"))


def _make_copier(original: Any) -> Callable[[], Any]:
    """Return a function that copies a config's sections and dictionaries, and shares all else.

    `copy.deepcopy` would take most of a search's time.
    """
    if isinstance(original, dict):
        return original.copy
    values = vars(original)
    child_copiers = {
        name: _make_copier(value) for name, value in values.items() if isinstance(value, dict) or is_section(value)
    }

    def make_copy() -> Any:
        copy = object.__new__(type(original))
        vars(copy).update(values, **{name: copy_child() for name, copy_child in child_copiers.items()})
        return copy

    return make_copy
