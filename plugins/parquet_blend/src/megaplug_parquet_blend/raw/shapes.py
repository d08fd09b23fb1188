"""Recognise the layout of a record: which of its fields holds which part of a conversation."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from core_hooks import MegaplugError, suggest
from megaplug_parquet_blend.raw.record import BadRecord, nested, plain_keys, plain_name

PARTS = ("messages", "prompt", "input", "response", "reasoning", "system", "tools", "history")
NAME_THE_COLUMNS = "Name the columns with --column prompt=NAME --column response=NAME, or --column messages=NAME."

_LAYOUTS: list[dict[str, str]] = [
    *({"messages": name} for name in ("messages", "conversations", "conversation")),
    *({"prompt": "instruction", "input": "input", "response": name} for name in ("output", "response")),
    *({"prompt": "prompt", "response": name} for name in ("completion", "response", "answer", "output")),
    *({"prompt": "question", "response": name} for name in ("answer", "response")),
]
# Tried only when none of the above fits, since their columns also occur beside those.
_LAST_RESORTS = [
    {"prompt": "prompt", "response": "extra_info.answer"},  # verl
    {"prompt": "input", "response": "output"},  # Bridge's own
]
MISSING: Any = object()


def check_columns(columns: Mapping[str, str]) -> None:
    for part in columns:
        if part not in PARTS:
            raise MegaplugError(f"A column cannot be the {part!r}.{suggest(part, PARTS)} Known: {', '.join(PARTS)}.")
    if "messages" in columns and ("prompt" in columns or "response" in columns):
        raise MegaplugError("Name either the messages column, or the prompt and response columns, not both.")


def is_header(names: Collection[str], columns: Mapping[str, str]) -> bool:
    return "rejected" in names or any(  # Preference data has a refusal of its own.
        all(name in names or name.partition(".")[0] in names for name in _required(layout))
        for layout in _layouts(_LAYOUTS + _LAST_RESORTS, columns)
    )


def columns_in(record: Any, columns: Mapping[str, str]) -> set[str]:
    """The parts whose named column the record has."""
    fields = plain_keys(record) if isinstance(record, dict) else {}
    return {part for part, name in columns.items() if lookup(fields, plain_name(name)) is not MISSING}


def _layouts(known: list[dict[str, str]], columns: Mapping[str, str]) -> list[dict[str, str]]:
    if not columns:
        return known
    named = {part: plain_name(name) for part, name in columns.items()}
    if "messages" in named or {"prompt", "response"} <= named.keys():
        return [named]
    paired = "prompt" in named or "response" in named
    return [layout | named for layout in known if not (paired and "messages" in layout)]


def _required(layout: Mapping[str, str]) -> tuple[str, ...]:
    return (layout["messages"],) if "messages" in layout else (layout["prompt"], layout["response"])


def lookup(fields: dict[str, Any], name: str) -> Any:
    """A field's value. In a dotted name, each word is a key of an object or a position in a list."""
    if name in fields or "." not in name:
        return fields.get(name, MISSING)
    outer, _, inner = name.partition(".")
    return lookup(_members(fields.get(outer), outer), inner)


def other_fields(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The fields that `names` do not reach, by their own dotted names."""
    names = set(names)
    others: dict[str, Any] = {}
    for key, value in fields.items():
        if key in names:
            continue
        if inner := [name.removeprefix(f"{key}.") for name in names if name.startswith(f"{key}.")]:
            others |= {f"{key}.{name}": item for name, item in other_fields(_members(value, key), inner).items()}
        else:
            others[key] = value
    return others


def _members(value: Any, name: str) -> dict[str, Any]:
    value = nested(value, name)
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value)}
    return plain_keys(value) if isinstance(value, dict) else {}


def choose_layout(fields: dict[str, Any], columns: Mapping[str, str]) -> dict[str, str]:
    for part, name in columns.items():
        if part in ("messages", "prompt", "response") and lookup(fields, plain_name(name)) is MISSING:
            raise BadRecord(f"there is no column {name!r}.{suggest(name, fields)} The record has: {', '.join(fields)}.")
    for known in (_LAYOUTS, _LAST_RESORTS):
        fits = {
            _required(layout): layout
            for layout in _layouts(known, columns)
            if all(lookup(fields, name) is not MISSING for name in _required(layout))
        }
        # A table that joins layouts leaves the others' cells empty.
        filled = [names for names in fits if all(lookup(fields, name) not in (None, "", []) for name in names)]
        if len(filled) > 1:
            options = " or as ".join(" + ".join(names) for names in filled)
            raise BadRecord(f"the record is ambiguous: it could be read as {options}. {NAME_THE_COLUMNS}")
        if fits:
            return fits[filled[0]] if filled else next(iter(fits.values()))
    if "reward_model" in fields:
        raise BadRecord(
            "this verl record has no worked answer in extra_info.answer. "
            "To learn the bare result, pass --column response=reward_model.ground_truth."
        )
    raise BadRecord(f"no known layout has the fields {', '.join(fields)[:200] or '(none)'}. {NAME_THE_COLUMNS}")
