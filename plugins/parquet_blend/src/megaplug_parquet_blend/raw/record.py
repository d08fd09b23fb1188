"""What the readers hand on, and the limits that all of them keep."""

import ast
import json
import re
from functools import lru_cache
from typing import Any, NamedTuple, Self

MAX_RECORD_CHARS = 16 * 2**20
MAX_NESTING = 64
MAX_PYTHON_SYNTAX = 2**18
TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARS:,} characters. Split or remove it."
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels. Flatten or remove it."
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.S)
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_KEYWORDS = re.compile(
    "loss|mask|weight|train|learn|supervis|kto|chosen|rejected|image|img|video|audio|picture|photo|screenshot"
    "|tool|function|call|reasoning|system|_text|extra|reward|ground"
)

REASONING_COPIES = ("thinking", "reasoning")
"""Other keys under which templates look for a message's `reasoning_content`."""

type Message = dict[str, Any]
"""As chat templates take it. `weight` is 0 if it is not learned, and `unlearned` lists spans that are not."""


class BadRecord(Exception):
    """A cause and a remedy, to which the caller adds the file and the line."""


class OverLimit(BadRecord):
    """The value may be well formed, but is too costly to read."""


class Number(float):
    """A JSON number that remembers how it was typed, in case it is an answer."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Number, (self.text,)


class Record(NamedTuple):
    where: str
    value: Any
    size: int
    """Roughly its characters, to bound the memory of a batch."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Continuation(NamedTuple):
    context: str
    text: str


class Excerpt(NamedTuple):
    """A part of a document."""

    before: str
    """The end of the part before it, on which its first tokens may depend. Empty for the first."""
    text: str
    is_last: bool


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, item in pairs:
            if key in seen or item != value[key]:
                raise BadRecord(f"the key {key!r} appears twice in one object. Keep one.")
            seen.add(key)
    return value


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise OverLimit(TOO_DEEP)


def nested(value: Any, name: str) -> Any:
    """A list or an object, which a table may hold as JSON text or, from pandas, as Python's."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = DECODER.decode(value)
    except RecursionError:
        raise OverLimit(TOO_DEEP) from None
    except ValueError as error:
        # Python's parser takes hundreds of bytes for each character that is not in a string.
        if len(_PYTHON_STRING.sub("'", value, count=MAX_PYTHON_SYNTAX + 1)) > MAX_PYTHON_SYNTAX:
            raise OverLimit(
                f"{name} is not valid JSON ({error}), and is over the limit for Python's syntax of "
                f"{MAX_PYTHON_SYNTAX:,} characters outside strings. Save it as JSON."
            ) from None
        try:
            parsed = json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRecord(f"{name} is text but not valid JSON ({error}): {value[:40]!r}. Fix it.") from None
    check_nesting(parsed)
    return parsed


@lru_cache(maxsize=1024)
def _plain_name(name: str) -> str:
    words = _HUMP.sub("_", name).lower()
    # A name with none of these words is only lowered, so `--column` finds BestAnswer as bestanswer.
    return (words if _KEYWORDS.search(words) else name.lower()).replace(" ", "_").replace("-", "_")


def plain_name(name: Any) -> str:
    """In lower case and with underscores, also for camelCase."""
    return _plain_name(str(name).strip())


def plain_keys(value: dict[Any, Any]) -> dict[str, Any]:
    """The same object with lower-case, unpadded keys."""
    result = {plain_name(key): item for key, item in value.items()}
    if len(result) < len(value):
        for key, item in value.items():
            if result[plain_name(key)] != item:
                raise BadRecord(f"two fields are called {plain_name(key)!r}, but for case or spaces. Rename one.")
    return result
