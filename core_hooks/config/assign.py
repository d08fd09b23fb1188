"""Put the user's overrides into the config, and see that they stay there."""

from collections.abc import Sequence
from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.problems import Problems
from core_hooks.api.secrets import without_secrets
from core_hooks.config.adapter import named_adapter
from core_hooks.config.coerce import MismatchError, as_variables, coerce_entry, coerce_field
from core_hooks.request.overrides import Override
from core_hooks.upstream.tree import declared, is_section, no_such_field, plain, read


class Assigned:
    """The overrides that were applied to a config, with the values they gave."""

    def __init__(self, config: Any, overrides: Sequence[Override], other_keys: tuple[str, ...] = ()) -> None:
        """`other_keys` are no fields, but a misspelt key may have meant one."""
        self._config, self._other_keys = config, other_keys
        self._wanted: dict[str, tuple[Override, Any]] = {}
        problems = Problems()
        # A whole section goes in before the fields inside it.
        for override in sorted(overrides, key=lambda override: override.key.count(".")):
            with problems.collect():
                self._apply(override)
        problems.raise_if_any()

    def _apply(self, override: Override) -> None:
        _assign(self._config, override, self._other_keys)
        refusals = Problems()
        for each in [*(earlier for earlier, _ in self._wanted.values()), override]:
            if each is override or override.key.startswith(f"{each.key}."):
                self._wanted[each.key] = each, plain(read(self._config, each.key))
        for lost in self.lost():
            refusals.append(self.refusal(lost, str(override)))
            self.release(lost.key)
        refusals.raise_if_any()

    def __contains__(self, key: str) -> bool:
        return key in self._wanted

    def release(self, key: str) -> None:
        """For an override that the host has acted on itself."""
        self._wanted.pop(key, None)

    def accept(self, key: str) -> None:
        """For an override of a whole section, in which the host has changed a field and said so."""
        if key in self._wanted:
            self._wanted[key] = self._wanted[key][0], plain(read(self._config, key))

    def lost(self) -> list[Override]:
        return [
            override for override, value in self._wanted.values() if plain(read(self._config, override.key)) != value
        ]

    def require_held(self, cause: str, remedy: str = "") -> None:
        """Refuse any override that the stage just run, called `cause`, has undone."""
        Problems(self.refusal(override, cause, remedy) for override in self.lost()).raise_if_any()

    def refusal(self, override: Override, cause: str, remedy: str = "") -> str:
        final = without_secrets(plain(read(self._config, override.key)), override.key)
        outcome = "replaces it" if isinstance(final, dict) else f"sets it to {final}"
        return f"{override} would not hold: {cause} {outcome}. {remedy or 'Change that, or drop this.'}"


def _assign(config: Any, override: Override, other_keys: tuple[str, ...]) -> None:
    *path, name = override.key.replace("model.transformer.", "model.").split(".")
    section, field, levels = config, None, 0  # the last field on the path, and how far the key goes into its value
    for depth, part in enumerate(path):
        if isinstance(section, dict):
            section, levels = section.setdefault(part, {}), levels + 1
        elif part not in declared(section):
            raise MegaplugError(no_such_field(config, override.key, other_keys))
        else:
            if getattr(section, part) is None:
                setattr(section, part, _empty(section, part, ".".join(path[: depth + 1]), override))
            section, field, levels = getattr(section, part), declared(section)[part], 1
        if not (is_section(section) or isinstance(section, dict)):
            raise MegaplugError(
                f"Cannot set {override.key}: {'.'.join(path[: depth + 1])} has no fields. Set it whole."
            )
    value = as_variables(override.typed()) if override.key.split(".")[0] == "env_vars" else override.typed()
    try:
        if field and isinstance(section, dict):
            section[name] = coerce_entry(*field, levels, value)
        elif name not in declared(section):
            raise MegaplugError(no_such_field(config, override.key, other_keys))
        elif override.key == "mixed_precision" and isinstance(value, str):
            config.mixed_precision = upstream.named_precision(value)
        elif override.key == "peft" and isinstance(value, str):
            adapter = named_adapter(value, config.model)
            config.peft = config.peft if type(config.peft) is type(adapter) else adapter  # a recipe's own LoRA stays
        else:
            setattr(section, name, coerce_field(*declared(section)[name], value))
    except MismatchError as mismatch:
        expected = str(mismatch)
        sentence = expected if "?" in expected else f"{expected}."
        raise MegaplugError(f"{override} is wrong: the field takes {sentence}") from None


def _empty(section: Any, name: str, key: str, override: Override) -> dict[str, Any]:
    try:
        value = coerce_field(*declared(section)[name], {})
    except MismatchError:
        value = None
    if not isinstance(value, dict):
        remedy = "Add peft=lora." if key == "peft" else "Start from a recipe that has one."
        raise MegaplugError(f"Cannot set {override.key}: this recipe has no {key}. {remedy}")
    return value
