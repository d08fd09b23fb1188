"""Recognise the layout of a record, and turn it into a conversation."""

from collections.abc import Collection, Mapping
from typing import Any

from core_hooks import MegaplugError, suggest
from megaplug_parquet_blend.raw.messages import as_messages, as_text, looks_like_messages
from megaplug_parquet_blend.raw.record import BadRecord, Conversation, nested, plain_keys, plain_name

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
_EXTRAS = {
    "input": ("context",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning", "reasoning_content"),
    "history": ("history",),
}
# NVIDIA's post-training sets have a `reasoning` column that holds a setting, not a thought.
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "low", "medium", "high")
_MISSING: Any = object()


def check_columns(columns: Mapping[str, str]) -> None:
    for part in columns:
        if part not in PARTS:
            raise MegaplugError(f"A column cannot be the {part!r}.{suggest(part, PARTS)} Known: {', '.join(PARTS)}.")
    if "messages" in columns and ("prompt" in columns or "response" in columns):
        raise MegaplugError("Name either the messages column, or the prompt and response columns, not both.")


def is_header(names: Collection[str], columns: Mapping[str, str]) -> bool:
    return any(
        all(name in names or name.partition(".")[0] in names for name in _required(layout))
        for layout in _layouts(_LAYOUTS + _LAST_RESORTS, columns)
    )


def columns_in(record: Any, columns: Mapping[str, str]) -> set[str]:
    """The parts whose named column the record has."""
    fields = plain_keys(record) if isinstance(record, dict) else {}
    return {part for part, name in columns.items() if _get(fields, plain_name(name)) is not _MISSING}


def to_conversation(record: Any, columns: Mapping[str, str]) -> Conversation:
    if isinstance(record, list):
        return Conversation(as_messages(record, "the record"))
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {repr(record)[:40]}, not an object. Fix or remove it.")
    fields = plain_keys(record)
    layout = _choose(fields, columns)
    parts = {part: value for part, name in layout.items() if (value := _get(fields, name)) is not _MISSING}
    for part, names in _EXTRAS.items():
        if parts.get(part) in (None, ""):
            parts[part] = next(
                (fields[name] for name in names if fields.get(name) and name not in layout.values()), None
            )
    if "reasoning" not in columns and str(parts["reasoning"]).strip().lower() in _SWITCHES:
        parts["reasoning"] = None
    for part in ("input", "reasoning", "history"):
        if "messages" in layout and part in columns:
            raise BadRecord(f"a list of messages has no place for the {part} column. Put it into the messages.")
    messages = as_messages(parts["messages"], layout["messages"]) if "messages" in layout else _exchange(parts, layout)
    if system := as_text(parts["system"], "system"):
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise BadRecord("there is both a system field and a different system message. Keep one.")
    tools = nested(parts["tools"], "tools") or []
    tools = [nested(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    return Conversation(messages, tools or None)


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


def _get(fields: dict[str, Any], name: str) -> Any:
    if name in fields or "." not in name:
        return fields.get(name, _MISSING)
    outer, _, inner = name.partition(".")
    value = nested(fields.get(outer), outer)
    return _get(plain_keys(value), inner) if isinstance(value, dict) else _MISSING


def _choose(fields: dict[str, Any], columns: Mapping[str, str]) -> dict[str, str]:
    for part, name in columns.items():
        if part in ("messages", "prompt", "response") and _get(fields, plain_name(name)) is _MISSING:
            raise BadRecord(f"there is no column {name!r}.{suggest(name, fields)} The record has: {', '.join(fields)}.")
    for known in (_LAYOUTS, _LAST_RESORTS):
        fits = {
            _required(layout): layout
            for layout in _layouts(known, columns)
            if all(_get(fields, name) is not _MISSING for name in _required(layout))
        }
        # A table that joins layouts leaves the others' cells empty.
        filled = [names for names in fits if all(_get(fields, name) not in (None, "", []) for name in names)]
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


def _exchange(parts: dict[str, Any], layout: Mapping[str, str]) -> list[dict[str, Any]]:
    messages = []
    for pair in nested(parts["history"], "history") or []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("history must be a list of [prompt, response] pairs. Fix or remove it.")
        messages += _side(pair[0], "user", "history") + _side(pair[1], "assistant", "history")
    prompt = _side(parts["prompt"], "user", layout["prompt"])
    response = _side(parts["response"], "assistant", layout["response"])
    if (extra := as_text(parts["input"], "input")).strip():
        prompt[-1]["content"] = "\n\n".join(filter(None, [prompt[-1]["content"], extra]))
    if reasoning := as_text(parts["reasoning"], "reasoning"):
        response[-1].setdefault("reasoning_content", reasoning)
    if response[-1]["content"].strip() and not any(message["content"].strip() for message in prompt):
        raise BadRecord(f"{layout['prompt']} is empty, so the response answers nothing. Fill it, or remove the record.")
    return messages + prompt + response


def _side(value: Any, role: str, name: str) -> list[dict[str, Any]]:
    messages = as_messages(value, name) if looks_like_messages(value) else []
    return messages or [{"role": role, "content": as_text(value, name)}]
