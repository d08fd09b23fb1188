"""What planning finds wrong."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from core_hooks.api.problems import Problems


@dataclass(frozen=True)
class Findings:
    problems: Problems = field(default_factory=Problems)
    warnings: list[str] = field(default_factory=list)

    def add(self, messages: Iterable[str], *, only_warn: bool) -> None:
        (self.warnings if only_warn else self.problems).extend(messages)
