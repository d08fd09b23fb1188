"""The result of planning a request for a machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.records import PreparedData
from core_hooks.api.types import Config
from core_hooks.config.components import Components
from core_hooks.config.settings import Settings
from core_hooks.plan.epochs import Length
from core_hooks.plan.findings import Findings
from core_hooks.request.request import Request
from core_hooks.runs.folder import RunFolder


@dataclass(frozen=True)
class Start:
    """The step at which a run starts, and the run that it resumes."""

    step: int = 0
    is_complete: bool = False
    earlier: dict[str, Any] = field(default_factory=dict)
    """This is the manifest of the resumed run. It is empty for a new run."""

    changes: dict[str, list[Any]] = field(default_factory=dict)
    """These convergence settings differ from the resumed run's, with the user's permission."""

    continued: Mapping[str, Any] | None = None
    """This is `earlier`, or else the `first_release` and `config` of another run's checkpoint that is continued."""

    code_checksums: Mapping[str, str] = field(default_factory=dict)
    """Each model, dataset source, objective and reward from a user's file has one, under a key like "reward score"."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that a run needs, and everything that planning found wrong with it."""

    request: Request
    machine: Machine
    world_size: int
    config: Config
    components: Components
    settings: Settings
    length: Length

    # A later stage skips the work whose precondition among these three does not hold.
    is_dataset_configured: bool
    has_valid_values: bool
    is_resolved: bool

    problems: Sequence[str]
    """Each is a reason why the job cannot run."""

    warnings: Sequence[str]
    notices: Sequence[str]
    """These report what planning decided, such as a speedup that it left out or the revision of a hub model."""

    convergence_changes: Mapping[str, list[Any]]
    """Maps each convergence field that the user changed to its values before and after."""

    platform_changes: Mapping[str, list[Any]]
    late_variables: dict[str, str]
    """The process did not start with these `config.env_vars`. CUDA and the libraries read many only as they load."""

    # The later stages fill in the remaining fields.
    data: PreparedData = field(default_factory=lambda: PreparedData({}))
    memory: dict[str, Any] | None = None
    memory_problem: str | None = None
    """If the job does not fit its GPUs, this is the entry of `problems` that says so."""

    start: Start = field(default_factory=Start)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.request.out)))

    def with_findings(self, findings: Findings) -> Self:
        """Return a copy with these problems and warnings after its own."""
        problems = (*self.problems, *findings.problems)
        warnings = (*self.warnings, *findings.warnings)
        return replace(self, problems=problems, warnings=warnings)

    def checked(self) -> Self:
        """Raise the plan's problems if it has any, and otherwise return it."""
        Problems(self.problems).raise_if_any()
        return self

    def heading(self) -> dict[str, Any]:
        """Return the entries with which a verb's result describes this plan."""
        return {
            **self.request.identity(),
            "hardware": f"{self.machine.hardware.name}:{self.world_size}",
            "notices": [*self.request.all_notices(), *self.notices],
            "components": self.components.describe(),
            "settings": self.settings.describe(),
        }
