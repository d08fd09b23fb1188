"""Tokenize text that goes through no chat template."""

import re

import numpy as np

from megaplug_parquet_blend.chat.tokenizer import Tokenizer
from megaplug_parquet_blend.raw.record import BadRecord, Continuation, Excerpt
from megaplug_parquet_blend.raw.usage import Usage
from megaplug_parquet_blend.store.format import LEARNED


class PlainEncoder:
    def __init__(self, tokenizer: Tokenizer, eos_id: int, sanitize: bool, *, opens_with_eos: bool = True) -> None:
        """Only a token that follows another can be learned. So, where the tokenizer puts no BOS before a text,
        `opens_with_eos` puts an EOS there, as if another document had just ended."""
        self._backend, self._eos = tokenizer.backend(adds_tokens=True), eos_id
        added = self._backend.encode("a")
        self._opening = added.ids[: added.special_tokens_mask.index(0)] or ([self._eos] if opens_with_eos else [])
        self._backend.post_processor, self._backend.encode_special_tokens = None, sanitize
        special = [token.content for token in self._backend.get_added_tokens_decoder().values() if token.special]
        self._typed = re.compile("|".join(re.escape(token) for token in special if token.strip()) or "(?!)")

    def excerpt(self, excerpt: Excerpt, usage: Usage) -> np.ndarray:
        """Its share of the ids of the whole document."""
        usage.counts["typed_control_tokens"] += len(self._typed.findall(excerpt.text))
        ids = self._ids(excerpt.before + excerpt.text)
        if excerpt.before:
            known = self._ids(excerpt.before)
            ids = ids[len(known) :] if ids[: len(known)] == known else self._ids(excerpt.text)
        elif ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        if excerpt.is_last and ids[-1:] != [self._eos]:
            ids.append(self._eos)
        return np.array(ids, np.uint32)

    def continuation(self, sample: Continuation, usage: Usage, limit: int) -> np.ndarray | None:
        """As `Encoder.encode` does for a conversation."""
        if not sample.text.strip():
            return None
        whole = (sample.context + sample.text)[: 64 * limit]  # What is cut here is far too long anyway.
        tokens = self.excerpt(Excerpt("", whole, is_last=True), usage)
        context = self.excerpt(Excerpt("", whole[: len(sample.context)], is_last=False), Usage())[: len(tokens) - 1]
        shared = int(np.cumprod(tokens[: len(context)] == context).sum())
        tokens[max(shared - 1, 0) : -1] |= LEARNED
        return tokens

    def _ids(self, text: str) -> list[int]:
        try:
            return self._backend.encode(text, add_special_tokens=False).ids
        except TypeError as error:
            raise BadRecord("the text holds half of a \\uD800-\\uDFFF surrogate pair. Remove it.") from error
