"""Bring OpenAI's and ShareGPT's messages into the one form that chat templates take."""

import json
import re
from typing import Any

from megaplug_parquet_blend.raw.record import BadRecord, nested, plain_keys, plain_name

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_LEARN_FLAGS = ("weight", "loss", "train", "training")  # OpenAI's, ms-swift's and Axolotl's.
_FLAG_VALUES = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*["'](role|from)["']\s*:)\s*["'](role|from|content|value)["']""", re.I | re.S
)


def looks_like_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(plain_keys(first))


def as_messages(value: Any, name: str) -> list[dict[str, Any]]:
    value = nested(value, name)
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRecord(f"{name} must be a list of messages, not {repr(value)[:40]}. Fix the record.")
    return [_message(nested(item, f"message {n}"), f"message {n}") for n, item in enumerate(value, 1)]


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell.
        return ""
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_text_part(plain_keys(part), name) for part in value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    raise BadRecord(f"{name} must be text or a list of text parts, not {repr(value)[:40]}. Fix the record.")


def _text_part(part: dict[str, Any], name: str) -> str:
    kind = plain_name(part.get("type", "text"))
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise BadRecord(f"{name} has a part of type {kind!r} without text, and only text can be packed. Remove it.")
    return part["text"]


def _message(item: Any, name: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise BadRecord(f"{name} must be an object with a role and content, not {repr(item)[:40]}. Fix the record.")
    message = {key: value for key, value in plain_keys(item).items() if value is not None}
    speaker = plain_name(message.pop("role", None) or message.pop("from", ""))
    if speaker not in _ROLES:
        found = f"the unknown role {speaker!r}" if speaker else "no role"
        raise BadRecord(f"{name} has {found}. Use system, user, assistant or tool.")
    role = message["role"] = _ROLES[speaker]
    content = message.pop("content" if "content" in message else "value", None)
    calls = nested(message.pop("tool_calls", None) or message.pop("function_call", None), f"{name}'s tool_calls")
    if speaker in ("function_call", "tool_call"):
        calls, content = nested(content, name), None
    thoughts = [as_text(message[key], f"{name}'s {key}") for key in _REASONING if key in message][:1]
    if content is None and not (calls or thoughts) and (others := message.keys() - {"role", "name", *_LEARN_FLAGS}):
        raise BadRecord(f"{name} has no content, only {', '.join(sorted(others))}. Put its text under `content`.")
    if role == "tool" and (isinstance(content, dict) or (isinstance(content, list) and not _are_parts(content))):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list) and _are_parts(content):
        inner = [part for part in content if part.get("type") in _REASONING]
        thoughts += [as_text(part.get(part["type"]) or part.get("text"), name) for part in inner]
        content = [part for part in content if part not in inner]
    message["content"] = as_text(content, name)
    message.pop("reasoning_content", None)
    if (reasoning := "".join(thoughts)).strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    if flags := [_flag(message[key], key, name) for key in _LEARN_FLAGS if key in message]:
        message["weight"] = min(flags)
    return message


def _flag(value: Any, key: str, name: str) -> int:
    if (flag := _FLAG_VALUES.get(str(value).strip().lower())) is None:
        raise BadRecord(f"{name} has the {key} {repr(value)[:40]}. Use 1 to learn a turn, or 0 not to.")
    return flag


def _are_parts(content: list[Any]) -> bool:
    return all(isinstance(part, dict) and "type" in part for part in content)


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    call = nested(call, f"{name}'s tool call")
    function = nested(call.get("function", call), f"{name}'s function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"{name} has a tool call without a function name. Add it.")
    arguments = nested(function.get("arguments"), f"the arguments field of {name}'s call to {function['name']}")
    if not isinstance(arguments, dict | None):
        raise BadRecord(f"the arguments of {name}'s call to {function['name']} must be a JSON object. Fix them.")
    outer = call if "function" in call else {}
    return {**outer, "type": "function", "function": {**function, "arguments": arguments or {}}}
