"""Tokenize a conversation whole, and mark the tokens of the assistant's turns."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from tokenizers import Encoding

from core_hooks import MegaplugError, suggest
from megaplug_parquet_blend.chat.tokenizer import Tokenizer
from megaplug_parquet_blend.chat.turns import TurnFinder
from megaplug_parquet_blend.raw.record import BadRecord, Conversation
from megaplug_parquet_blend.store.format import LEARNED

_MARGIN = 256  # Cutting a text changes its last few tokens.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None, variables: Mapping[str, Any]) -> None:
        self.templates = tokenizer.templates if template is None else {"default": template}
        if "default" not in self.templates:
            raise MegaplugError(f"The tokenizer {tokenizer.name} has no chat template. Pass one with --chat-template.")
        self._backend = tokenizer.backend()
        control = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        self._finders = {
            name: TurnFinder(source, {**tokenizer.special_tokens, **variables}, control)
            for name, source in self.templates.items()
            if name in ("default", "tool_use")
        }
        self.has_end_token = self._finders["default"].has_end_token
        settable = set().union(*(finder.settable for finder in self._finders.values()))
        for name in variables:
            if name not in settable:
                raise MegaplugError(
                    f"The chat template has no variable {name!r} to set.{suggest(name, settable) or ' Leave it out.'}"
                )

    def encode(self, conversation: Conversation, counts: Counter[str], limit: int) -> np.ndarray | None:
        """The ids, with `LEARNED` set on each whose successor is learned; None if there is no target.

        What the template leaves out is added to `counts`. Beyond twice `limit` tokens, the ids may stop short.
        """
        messages = conversation.messages
        targets = [number for number, message in enumerate(messages) if _is_target(message)]
        if not any(_says_something(messages[number]) for number in targets):
            return None
        finder = self._finders["tool_use" if conversation.tools and "tool_use" in self._finders else "default"]
        text, turns = finder.find(conversation)
        try:
            encoding, covered = self._opening(text, 2 * limit + _MARGIN)
        except TypeError as error:
            raise BadRecord("the text holds half of a \\uD800-\\uDFFF surrogate pair. Remove it.") from error
        tokens = np.array(encoding.ids, dtype=np.uint32)
        for number in targets:
            start, end = turns.get(number, (0, 0))
            _count_omissions(messages[number], text[start:end], counts)
            if start < min(end, covered):
                first, stop = _tokens_touching(encoding, start, end)
                tokens[max(first - 1, 0) : max(stop - 1, 0)] |= LEARNED
        return tokens

    def _opening(self, text: str, enough: int) -> tuple[Encoding, int]:
        """The tokens of the text or of a start with `enough` of them, and its characters.

        Tokenizing takes about 200 bytes a character, too much to spend on a record that cannot fit.
        """
        chars = 8 * enough
        while True:
            encoding = self._backend.encode(text[:chars], add_special_tokens=False)
            if chars >= len(text) or len(encoding) > enough:
                return encoding, chars
            chars *= 4


def _is_target(message: Mapping[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _says_something(message: Mapping[str, Any]) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _tokens_touching(encoding: Encoding, start: int, end: int) -> tuple[int, int]:
    first, stop = encoding.char_to_token(start), encoding.char_to_token(end)
    if first is not None and stop is not None and (chars := encoding.token_to_chars(stop)) and chars[0] == end:
        return first, stop
    # A token straddles the edge, or no token covers it. Listing every offset is slower.
    offsets = encoding.offsets
    return bisect_right(offsets, start, key=lambda pair: pair[1]), bisect_left(offsets, end, key=lambda pair: pair[0])


def _count_omissions(message: Mapping[str, Any], turn: str, counts: Counter[str]) -> None:
    answer, reasoning = message["content"], message.get("reasoning_content", "")
    if not reasoning and "</think>" in answer:
        thought, _, answer = answer.partition("</think>")
        reasoning = thought.rpartition("<think>")[2]
    if (reasoning := reasoning.strip()) and reasoning not in "".join(turn.rsplit(answer.strip() or "\0", 1)):
        counts["reasoning_dropped"] += 1
    for call in message.get("tool_calls", ()):
        counts["tool_calls_dropped"] += call["function"]["name"] not in turn
