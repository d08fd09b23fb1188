"""What a request comes to on a machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from core_hooks.api.machine import Machine
from core_hooks.api.problems import Problems
from core_hooks.api.records import PreparedData
from core_hooks.api.types import Config
from core_hooks.config.components import Components
from core_hooks.config.settings import Settings
from core_hooks.plan.start import Start
from core_hooks.request.request import Request
from core_hooks.runs.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Plan:
    request: Request
    machine: Machine
    world_size: int
    config: Config
    components: Components
    settings: Settings
    data: PreparedData
    memory: dict[str, Any] | None
    memory_problem: str | None
    """The one of `problems` which says that it does not fit."""

    start: Start

    problems: Sequence[str]
    """Why it cannot run. With any, the config may be unresolved."""

    warnings: Sequence[str]
    notices: Sequence[str]
    """Why speedups were left out, and the revision of a model from the hub."""

    convergence_changes: Mapping[str, list[Any]]
    """Convergence fields that the user changed, each with its value before and after."""

    platform_changes: Mapping[str, list[Any]]
    late_variables: dict[str, str]
    """Those of `env_vars` that this process did not start with. CUDA and the libraries read many only as they load."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.request.out)))

    def checked(self) -> Self:
        """Raise its problems, if it has any."""
        Problems(self.problems).raise_if_any()
        return self

    def heading(self) -> dict[str, Any]:
        return {
            **self.request.identity(),
            "hardware": f"{self.machine.hardware.name}:{self.world_size}",
            "notices": [*self.request.all_notices(), *self.notices],
            "components": self.components.describe(),
            "settings": self.settings.describe(),
        }
