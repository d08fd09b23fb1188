"""Read overrides from the command line and from YAML files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError

_KEY = re.compile(r"\+{0,2}([A-Za-z_]\w*(?:\.\w+)*)")
_TAG = "tag:yaml.org,2002:"
_SYNONYMS = {"max_tokens_per_gpu": "model.max_seqlen_per_dp_cp_rank"}  # verl's name


@dataclass(frozen=True)
class Override:
    """`key=value`. From the command line, `value` is text that `parsed` reads by Hydra's grammar."""

    key: str
    value: Any
    file: str | None = None

    def __str__(self) -> str:
        return f"{self.key}={self.value}" if self.file is None else f"{self.key}: {self.value!r} (in {self.file})"

    def parsed(self) -> Any:
        if self.file is not None:
            return self.value
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        quote = f"Quote text that has special characters: \"{self.key}='...'\"."
        try:
            (override,) = OverridesParser.create().parse_overrides([f"key={self.value}"])
        except HydraException as error:
            raise MegaplugError(f"Cannot read {self}: {str(error).splitlines()[0]}. {quote}") from None
        if override.is_sweep_override():
            raise MegaplugError(f"{self} is a sweep, and a run takes one value. Write a list as [a,b]. {quote}")
        return override.value()


def read_overrides(words: Sequence[str], files: Sequence[str | Path] = ()) -> tuple[list[Override], list[str]]:
    """Return one override a key, the last given, and a notice for each one that a later one replaced."""
    latest: dict[str, Override] = {}
    notices = []
    for override in [*(override for file in files for override in _from_yaml(Path(file))), *map(_from_word, words)]:
        earlier = latest.pop(override.key, None)
        if earlier and str(earlier.value) != str(override.value):
            notices.append(f"{override} replaces {earlier}.")
        latest[override.key] = override
    return list(latest.values()), notices


def _from_word(word: str) -> Override:
    key, equals, value = word.partition("=")
    match = _KEY.fullmatch(key)
    if not equals or not match:
        raise MegaplugError(f"{word!r} is not an override. Write key=value, as in train.train_iters=20 or key=null.")
    return Override(_SYNONYMS.get(match[1], match[1]), value)


def _from_yaml(file: Path) -> list[Override]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise MegaplugError(f"{file}, line {key.start_mark.line + 1}: {key.value} is set twice. Keep one.")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    # YAML 1.1 takes 1e-4 for text, 2026-01-01 for a date, 010 for eight and 1:30 for ninety.
    def number(kind: type, stock: Any, loader: Any, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        return kind(node.value) if node.value.lstrip("+-").isdecimal() else stock(loader, node)

    Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")
    Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)
    Loader.add_constructor(f"{_TAG}int", partial(number, int, Loader.construct_yaml_int))
    Loader.add_constructor(f"{_TAG}float", partial(number, float, Loader.construct_yaml_float))
    try:
        document = yaml.load(file.read_bytes(), Loader)
    except OSError as error:
        raise MegaplugError(f"Cannot read {file}: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise MegaplugError(f"{file} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MegaplugError(f"{file}{line} is not valid YAML: {error.problem}.") from None
    if not isinstance(document, Mapping | None):
        raise MegaplugError(f"{file} must map fields to values, as in `train: {{train_iters: 20}}`.")
    try:
        overrides = [Override(_SYNONYMS.get(key, key), value, str(file)) for key, value in _leaves(document or {})]
    except RecursionError:
        raise MegaplugError(f"{file} has a section that contains itself. Remove that alias.") from None
    keys = [override.key for override in overrides]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise MegaplugError(f"{file}: {twice} is set twice. Keep one.")
    return overrides


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
