"""All the rules on a config's values. Each set of them computes with values that those before it have passed."""

from collections.abc import Iterable

from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config
from core_hooks.check.layout.problems import layout_problems, model_size_problems, run_size_problems
from core_hooks.check.ranges import range_problems
from core_hooks.check.schedule import schedule_problems
from core_hooks.upstream.tree import read


def value_problems(config: Config, world_size: int, provider: ModelProvider | None) -> list[str]:
    outside = range_problems(config)
    problems = list(outside.values())
    if _has_sound_counts(config, outside):
        problems += layout_problems(config, world_size, provider)
    if not any(key.startswith(("optimizer.", "scheduler.", "train.")) for key in outside):
        problems += schedule_problems(config)
    return problems


def value_problems_in_any_layout(config: Config, provider: ModelProvider | None) -> list[str]:
    """Without these, a search can compute with the config."""
    return list(range_problems(config).values()) or [*model_size_problems(config, provider), *run_size_problems(config)]


def is_sound_model(config: Config, provider: ModelProvider | None) -> bool:
    """Whether components can compute with the model's sizes."""
    return _has_sound_counts(config, range_problems(config)) and not model_size_problems(config, provider)


def _has_sound_counts(config: Config, outside: Iterable[str]) -> bool:
    """Whether rules can divide by the model's whole numbers. `outside` has the keys of `range_problems`."""
    return all(isinstance(read(config, key), float) for key in outside if key.startswith("model."))
