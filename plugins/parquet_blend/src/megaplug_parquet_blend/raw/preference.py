"""Tell pairs of a chosen and a rejected answer from data for supervised training."""

import re
from typing import Any

from megaplug_parquet_blend.raw.messages import is_messages, parse_messages
from megaplug_parquet_blend.raw.record import BadRecord
from megaplug_parquet_blend.raw.usage import is_empty, or_ignore

_KINDS = "(_(response|answer|completion|output|text|message|conversation)s?)?"
_CHOSEN, _REJECTED = re.compile(f"chosen{_KINDS}"), re.compile(f"rejected{_KINDS}|non_preferred_output")
_PROMPTS = ("prompt", "question", "instruction", "messages", "conversations", "conversation", "input")
_ANSWERS = ("messages", "conversations", "conversation", "completion", "response", "answer", "output")


def refuse_preference(fields: dict[str, Any]) -> None:
    if not (rejected := _find(_REJECTED, fields)):
        return
    if not (chosen := _find(_CHOSEN, fields)):
        remedy = f"If the record's own answer is the chosen one, {or_ignore(rejected)}"
    elif any(fields.get(name) == fields[chosen] for name in _ANSWERS):
        return  # The set has a copy of the chosen answer, made for supervised training.
    else:
        answer = parse_messages(fields[chosen], chosen)
        if isinstance(answer, list) and len(answer) > 1 and is_messages(answer):
            columns = f"--column messages={chosen}"
        else:
            prompt = next((name for name in _PROMPTS if not is_empty(fields.get(name))), "NAME")
            columns = f"--column prompt={prompt} --column response={chosen}"
        remedy = f"To learn the chosen answers alone, pass {columns}."
    raise BadRecord(
        f"this is preference data, with an answer in {rejected}, and it is being read for SFT. To train on the pairs, "
        f"use objective=dpo, or --kind pairs in `data pack`; both come with megaplug-preference. {remedy}"
    )


def _find(pattern: re.Pattern[str], fields: dict[str, Any]) -> str | None:
    for name, value in fields.items():
        is_switch = isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false"))
        if pattern.fullmatch(name) and not is_empty(value) and not is_switch:
            return name
    return None
