"""Apply all the rules on a config's values. A set of rules runs only if the values that it computes with are valid."""

from collections.abc import Iterable

from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config
from core_hooks.check.layout.adapters import shared_outer_problems
from core_hooks.check.layout.problems import layout_problems
from core_hooks.check.layout.sizes import model_size_problems, run_size_problems
from core_hooks.check.packed_rows import packed_attention_problems, packed_model_problems
from core_hooks.check.ranges import range_problems
from core_hooks.check.schedule import schedule_problems
from core_hooks.upstream.tree import read


def value_problems(config: Config, world_size: int, provider: ModelProvider | None) -> list[str]:
    out_of_range = range_problems(config)
    problems = list(out_of_range.values())
    if _has_valid_model_counts(config, out_of_range):
        problems += layout_problems(config, world_size, provider)
        problems += [*_unsupported_features(config), *packed_attention_problems(config)]
    if not any(key.startswith(("optimizer.", "scheduler.", "train.")) for key in out_of_range):
        problems += schedule_problems(config)
    return problems


def value_problems_in_any_layout(config: Config, provider: ModelProvider | None) -> list[str]:
    """Return the problems that no parallel layout can fix. The search can compute with a config that has none."""
    out_of_range = range_problems(config)
    if out_of_range:
        return list(out_of_range.values())
    return [*model_size_problems(config, provider), *run_size_problems(config), *_unsupported_features(config)]


def _unsupported_features(config: Config) -> list[str]:
    return [*packed_model_problems(config), *shared_outer_problems(config)]


def has_valid_model_sizes(config: Config, provider: ModelProvider | None) -> bool:
    """Whether components can compute with the model's sizes."""
    return _has_valid_model_counts(config, range_problems(config)) and not model_size_problems(config, provider)


def _has_valid_model_counts(config: Config, out_of_range: Iterable[str]) -> bool:
    """Whether the model's integer fields are all in range, so that the layout rules can divide by them."""
    return all(isinstance(read(config, key), float) for key in out_of_range if key.startswith("model."))
