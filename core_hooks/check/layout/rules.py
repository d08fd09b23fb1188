"""The search for parallel sizes that mend a broken rule."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from core_hooks.api.layout import FIELDS, Parallel, Rule, nearest

_LARGEST_SIZE = 128


def broken(rules: Sequence[Rule], parallel: Parallel) -> list[str]:
    """Each rule that fails, with the nearest sizes that mend it."""
    return [f"{rule.cause}. {_remedy(rule, rules, parallel)}." for rule in rules if not rule.holds(parallel)]


def _remedy(rule: Rule, rules: Sequence[Rule], parallel: Parallel) -> str:
    """Prefer sizes that also mend the other rules on them, then sizes that at least break no other."""
    holding = [other for other in rules if other.holds(parallel)]
    related = {size: [other for other in rules if size in other.sizes] for size in rule.sizes}
    options = (
        [option for size in rule.sizes for option in _option(size, related[size] + holding, parallel)]
        or [option for size in rule.sizes for option in _option(size, [rule, *holding], parallel)]
        or [option for size in rule.sizes for option in _option(size, [rule], parallel)]
    )
    large = [size for size in rule.sizes if (getattr(parallel, size) or 1) > 1]
    together = f"change {_names(large)} together" if len(large) > 1 else ""
    setting = f"set {', or '.join(options)}" if options else together
    text = ", or ".join(filter(None, [setting, rule.other_remedy])) or f"change {_names(rule.sizes)}"
    return text[0].upper() + text[1:]


def _option(size: str, rules: Sequence[Rule], parallel: Parallel) -> list[str]:
    def works(value: int) -> bool:
        change: dict[str, Any] = {size: value}
        changed = replace(parallel, **change)
        return all(rule.holds(changed) for rule in rules)

    current = parallel.etp if size == "given_etp" else getattr(parallel, size)
    values = current and nearest(current, filter(works, range(2 if size == "vp" else 1, _LARGEST_SIZE + 1)))
    return [f"{_names([size])} to {values}"] if values else []


def _names(sizes: Iterable[str]) -> str:
    return " and ".join(f"model.{FIELDS[size]}" for size in sizes)
