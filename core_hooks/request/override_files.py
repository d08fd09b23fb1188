"""Read the settings of a YAML file."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from core_hooks.api.errors import MegaplugError
from core_hooks.request.scalars import Unquoted

MAX_BYTES = 2 * 10**6
"""Of the file, and of what it would be with its aliases written out."""

MAX_DEPTH = 32
MAX_SETTINGS = 2000

_TAG = "tag:yaml.org,2002:"
_CHOICES_WITH_FIELDS = ("model", "dataset", "objective", "callbacks")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 takes 1e-4 for text, 2026-01-01 for a date, 010 for eight and 1:30 for ninety. This does not."""

    def construct_unquoted(self, node: yaml.ScalarNode) -> str:
        text, kind = self.construct_scalar(node), node.tag.removeprefix(_TAG)
        if ":" in text:
            return text
        try:
            is_decimal = kind == "int" and text.lstrip("+-").replace("_", "").isdecimal()
            value = int(text.replace("_", "")) if is_decimal else getattr(self, f"construct_yaml_{kind}")(node)
        except (ValueError, LookupError):
            problem = f"the value is no !!{kind}. Correct it, or make it text with quotes and no tag"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
        return Unquoted(text, value)


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")
_CONSTRUCTORS: dict[str, Any] = {
    **dict.fromkeys(["int", "float", "bool"], _Loader.construct_unquoted),
    **dict.fromkeys(["timestamp", "value"], _Loader.construct_yaml_str),
    **dict.fromkeys(["binary", "set", "omap", "pairs"], _Loader.construct_undefined),  # no field takes these
}
for _kind, _constructor in _CONSTRUCTORS.items():
    _Loader.add_constructor(_TAG + _kind, _constructor)


def read_settings(file: Path) -> list[tuple[str, Any]]:
    """Each dotted key with its value, in which numbers and booleans are `Unquoted`."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise MegaplugError(f"{file} is over the limit of {MAX_BYTES // 10**6} MB. Is it the config file?")
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return []
        _Extent(file).measure(root)
        document = loader.construct_document(root)
    except OSError as error:
        raise MegaplugError(f"Cannot read {file}: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise MegaplugError(f"{file} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MegaplugError(f"{file}{line} is not valid YAML: {error.problem}.") from None
    except (ValueError, OverflowError) as error:  # an escape such as "\U99999999"
        raise MegaplugError(f"{file}, line {loader.line + 1} is not valid YAML: {error}.") from None
    except RecursionError:
        raise MegaplugError(f"{file} is nested beyond the limit of {MAX_DEPTH} levels. Flatten it.") from None
    if not isinstance(document, Mapping | None):
        raise MegaplugError(f"{file} must map fields to values, as in `train: {{train_iters: 20}}`.")
    settings = list(_leaves(document or {}))
    if len(settings) > MAX_SETTINGS:
        raise MegaplugError(f"{file} has over the limit of {MAX_SETTINGS:,} settings. Keep those that you change.")
    return settings


class _Extent:
    """Holds a document to the limits. Each node is visited once, however many aliases name it."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._known: dict[yaml.Node, tuple[int, int, int] | None] = {}

    def measure(self, node: yaml.Node) -> tuple[int, int, int]:
        """With aliases written out and keys dotted: its characters, its settings and its depth."""
        if node in self._known:
            if (known := self._known[node]) is None:
                raise self._error(node, "this section contains itself. Remove that alias")
            return known
        self._known[node] = None
        if isinstance(node, yaml.ScalarNode):
            size, settings, depth = len(node.value) + 1, 1, 0
        elif isinstance(node, yaml.SequenceNode):
            items = [self.measure(item) for item in node.value]
            size, settings = 1 + sum(item[0] for item in items), max([1, *(item[1] for item in items)])
            depth = 1 + max((item[2] for item in items), default=0)
        else:
            pairs = [(self.measure(key), self.measure(value)) for key, value in node.value]
            size = 1 + sum(key[0] * value[1] + value[0] for key, value in pairs)
            settings = max(1, sum(value[1] for _, value in pairs))
            depth = 1 + max((value[2] for _, value in pairs), default=0)
            self._refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        if size > MAX_BYTES:
            limit = f"the limit of {MAX_BYTES // 10**6} MB"
            raise self._error(node, f"with its aliases written out, this is over {limit}. Use fewer aliases")
        if depth > MAX_DEPTH:
            raise self._error(node, f"this is nested beyond the limit of {MAX_DEPTH} levels. Flatten it")
        self._known[node] = size, settings, depth
        return size, settings, depth

    def _refuse_repeats(self, keys: list[yaml.ScalarNode]) -> None:
        counts = Counter(key.value for key in keys)
        if repeated := [key for key in keys if counts[key.value] > 1]:
            name = repeated[-1].value
            hint = f", and write its fields as {name}.FIELD" if name in _CHOICES_WITH_FIELDS else ""
            raise self._error(repeated[-1], f"{name} is set twice. Keep one{hint}")

    def _error(self, node: yaml.Node, message: str) -> MegaplugError:
        return MegaplugError(f"{self._file}, line {node.start_mark.line + 1}: {message}.")


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
