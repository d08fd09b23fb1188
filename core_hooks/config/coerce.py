"""Check an override's value against its field's annotation, and convert what text cannot spell."""

import collections.abc
import enum
import sys
import types
import typing
from dataclasses import Field, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from core_hooks import upstream
from core_hooks.api.errors import suggest
from core_hooks.request.scalars import Unquoted, as_text, as_values

_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_UNIONS, _MAPPINGS = (typing.Union, types.UnionType), (dict, collections.abc.Mapping)
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class MismatchError(Exception):
    """The message says what was expected."""


def coerce_field(owner: Any, field: Field[Any], value: Any) -> Any:
    if value is None and field.default is None:  # upstream often writes `name: int = None`
        return None
    return coerce(_annotation(type(owner), field), value)


def coerce_entry(owner: Any, field: Field[Any], depth: int, value: Any) -> Any:
    """For a key that lies `depth` levels inside the dictionary of that field."""
    annotation = _annotation(type(owner), field)
    options = get_args(annotation) if get_origin(annotation) in _UNIONS else [annotation]
    mapping = next((each for each in options if get_origin(each) in _MAPPINGS and get_args(each)), None)
    entry = get_args(mapping)[1] if mapping else Any
    for _ in range(depth - 1):
        value = {"": value}
    value = coerce(entry, value)
    for _ in range(depth - 1):
        value = value[""]
    return value


def as_variables(value: Any) -> Any:
    """The environment holds only text, so a number or a boolean stays one only if it prints as it was typed."""
    if isinstance(value, dict):
        return {name: as_variables(item) for name, item in value.items()}
    return str(value) if isinstance(value, Unquoted) and str(value.value) != value else value


def _annotation(owner: type, field: Field[Any]) -> Any:
    if not isinstance(field.type, str):
        return field.type
    definer = next(base for base in owner.__mro__ if field.name in vars(base).get("__annotations__", {}))
    holder = types.SimpleNamespace(__annotations__={"field": field.type})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[definer.__module__]))["field"]
    except (NameError, TypeError):  # names that upstream imports only for type checkers
        return Any


def coerce(annotation: Any, value: Any) -> Any:
    """An `Unquoted` in `value` becomes its text where the field takes text, and else its number or boolean."""
    if isinstance(annotation, typing.TypeAliasType):
        return coerce(annotation.__value__, value)
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in _UNIONS:
        return _first_fit(arguments, value)
    if origin is Literal:
        return _one_of({str(option): option for option in arguments}, value)
    if origin in (list, tuple, set, collections.abc.Sequence):
        return _sequence(origin, arguments, value)
    if origin in _MAPPINGS:
        if not isinstance(value, dict):
            raise MismatchError("a mapping, such as {name:value}")
        keys, items = arguments or (Any, Any)
        return {coerce(keys, key): coerce(items, item) for key, item in value.items()}
    if origin is collections.abc.Callable:
        if function := upstream.named_function(as_values(value)):
            return function
        raise MismatchError("a function, which only a recipe can give")
    if isinstance(origin, type) and origin not in (Any, object):
        return _scalar(origin, as_text(value) if origin in (str, Path) else as_values(value))
    return as_values(value)


def _first_fit(options: tuple[Any, ...], value: Any) -> Any:
    expected = []
    # A number stays a number wherever one is allowed.
    for option in sorted(options, key=lambda option: (option is not type(as_values(value)), option in (str, Path))):
        try:
            return coerce(option, value)
        except MismatchError as mismatch:
            expected.append(str(mismatch))
    raise MismatchError(" or ".join(dict.fromkeys(expected)))


def _one_of(options: dict[str, Any], value: Any) -> Any:
    if str(as_values(value)) in options:
        return options[str(as_values(value))]
    if str(value) not in options:
        raise MismatchError(f"one of {', '.join(options)}{suggest(str(value), options).replace(' Did', '. Did')}")
    return options[str(value)]


def _sequence(origin: Any, arguments: tuple[Any, ...], value: Any) -> Any:
    if not isinstance(value, list):
        raise MismatchError("a list, such as [a,b]")
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        if len(value) != len(arguments):
            raise MismatchError(f"a list of {len(arguments)} items")
    else:
        arguments = (arguments[0] if arguments else Any,) * len(value)
    try:
        items = [coerce(annotation, item) for annotation, item in zip(arguments, value, strict=True)]
    except MismatchError as mismatch:
        raise MismatchError(f"a list in which the item is {mismatch}") from None
    return origin(items) if origin in (tuple, set) else items


def _overflows(number: float) -> bool:
    return isinstance(number, int) and abs(number) > sys.float_info.max


def _scalar(kind: type, value: Any) -> Any:
    import torch

    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if type(value) is kind:
        return value
    if issubclass(kind, enum.Enum):
        return _one_of(dict(kind.__members__), value)
    if kind is torch.dtype:
        name = str(value).removeprefix("torch.")
        if isinstance(dtype := getattr(torch, _DTYPE_NAMES.get(name, name), None), torch.dtype):
            return dtype
        raise MismatchError("a dtype, such as bfloat16 or float32")
    if is_number and ((kind is int and value.is_integer()) or (kind is float and not _overflows(value))):
        return kind(value)
    if kind in (str, Path) and (isinstance(value, str) or (is_number and isinstance(value, int))):
        return kind(str(value))
    if is_dataclass(kind):
        raise MismatchError("its fields to be set one by one")
    raise MismatchError("null" if kind is type(None) else _WORDS.get(kind, f"a {kind.__name__}"))
