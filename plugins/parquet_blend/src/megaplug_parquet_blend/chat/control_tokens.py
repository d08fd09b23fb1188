"""Tell the control tokens that someone typed from those that the chat template writes.

To keep typed ones as text, each special token gets an alias of the same length, which starts with a Unicode
noncharacter. Typed tokens pass through the template as aliases. Then the two change places, and the text goes to a
tokenizer that knows only the aliases.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from megaplug_parquet_blend.raw.record import REASONING_COPIES, BadRecord, Conversation

_MARK = "\ufdd0"
_REASONING_TAGS = ("<think>", "</think>")  # Data types these on purpose.


class ControlTokens:
    def __init__(self, backend: Tokenizer, sanitize: bool) -> None:
        """With `sanitize`, this changes `backend`, whose input must then come from `swap`."""
        special = {number: token for number, token in backend.get_added_tokens_decoder().items() if token.special}
        names = sorted((token.content for token in special.values() if token.content.strip()), key=len, reverse=True)
        self._sanitize = sanitize
        self._typed = _any_of([name for name in names if name not in _REASONING_TAGS])
        self._other = {name: _MARK + name[1:] for name in names}
        self._other |= {alias: name for name, alias in self._other.items()}
        self._either = _any_of(list(self._other))
        if sanitize:
            backend.encode_special_tokens = True
            aliases = {
                number: AddedToken(
                    self._other[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for number, token in special.items()
                if token.content in self._other
            }
            backend.add_tokens(list(aliases.values()))
            self._ids = np.arange(max(backend.get_vocab().values()) + 1, dtype=np.uint32)
            for number, alias in aliases.items():
                self._ids[backend.token_to_id(alias.content)] = number

    def mark(self, conversation: Conversation) -> tuple[Conversation, int]:
        """The conversation to render, and the number of control tokens that were typed in it."""
        count = 0

        def marked(text: str) -> str:
            nonlocal count
            if self._sanitize and _MARK in text:
                raise BadRecord("the text holds U+FDD0, which is not a character. Remove it.")
            changed, found = self._typed.subn(self._to_other, text)
            count += found
            return changed if self._sanitize else text

        # A token in the reasoning must not count again for each of its copies.
        messages = [
            {key: _map_text(value, marked) for key, value in message.items() if key not in REASONING_COPIES}
            for message in conversation.messages
        ]
        tools = _map_text(conversation.tools, marked)
        if not (count and self._sanitize):
            return conversation, count
        for message, typed in zip(messages, conversation.messages, strict=True):
            message |= {key: message["reasoning_content"] for key in REASONING_COPIES if key in typed}
        return Conversation(messages, tools), count

    def swap(self, text: str) -> str:
        """The rendered text as the tokenizer needs it. Its length does not change."""
        if not self._sanitize:
            return text
        if ascii(_MARK)[1:-1] in text:
            raise BadRecord("the chat template escapes a typed control token, so it cannot be kept as text. Remove it.")
        return self._either.sub(self._to_other, text)

    def ids(self, ids: list[int]) -> np.ndarray:
        return self._ids[ids] if self._sanitize else np.array(ids, dtype=np.uint32)

    def _to_other(self, match: re.Match[str]) -> str:
        return self._other[match[0]]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    return [_map_text(item, change) for item in value] if isinstance(value, list) else value
