"""The size of a model's embedding, without loading a tokenizer or using the network."""

import contextlib
import json
import math
from functools import cache
from pathlib import Path
from typing import Any

from core_hooks.api.types import Config
from core_hooks.request import hub


def padded_vocabulary(config: Config) -> int | None:
    """If the size comes from a tokenizer that is not on this machine, the model's own stands in, or else None."""
    model, tokenizer = config.model, config.tokenizer
    if model.vocab_size and not tokenizer.use_tokenizer_vocab_size:
        return model.vocab_size
    size = _count_tokens(tokenizer) or tokenizer.vocab_size or model.vocab_size
    multiple = model.make_vocab_size_divisible_by * model.tensor_model_parallel_size
    return math.ceil(size / multiple) * multiple if size else None


def _count_tokens(tokenizer: Any) -> int | None:
    if tokenizer.tokenizer_type == "HuggingFaceTokenizer" and tokenizer.tokenizer_model:
        return _stored_tokens(str(tokenizer.tokenizer_model))
    return None


@cache
def _stored_tokens(name: str) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # loading it will say what is wrong
        stored = json.loads(Path(hub.cached(name), "tokenizer.json").read_bytes())
        return max([len(stored["model"]["vocab"]), *(token["id"] + 1 for token in stored["added_tokens"])])
    return None
