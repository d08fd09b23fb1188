"""Catch a malformed record when its plugin loads, not in the middle of a run."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Literal, get_args, get_origin

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware
from core_hooks.api.records import Recipe, Record

_NAME = re.compile(r"\w[\w.-]*")


def validate(record: Record) -> None:
    what = f"{type(record).__name__} {record.name!r}"
    names = [record.name]
    if isinstance(record, Recipe):
        if isinstance(record.aliases, str):
            raise MegaplugError(f"{what}: aliases must be a list of names, not one string.")
        names += record.aliases
        Hardware.parse(record.hardware)
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name == "auto":
            raise MegaplugError(f"{what}: a name has letters, digits, _, . and - only, and is not 'auto'.")
    for field in fields(record):
        value, origin = getattr(record, field.name), get_origin(field.type)
        if origin is Literal and value not in get_args(field.type):
            raise MegaplugError(f"{what}: {field.name} must be one of {get_args(field.type)}, not {value!r}.")
        if origin is Callable and not callable(value):
            raise MegaplugError(f"{what}: {field.name} must be a function. Use lazy('module:function') to name one.")
