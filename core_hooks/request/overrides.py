"""Read overrides from the command line and from YAML files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.secrets import hide_secrets, without_secrets
from core_hooks.request.scalars import as_text, as_values, has_interpolation, paired, unescaped

_KEY = re.compile(r"\+{0,2}([A-Za-z_]\w*(?:\.\w+)*)")
_SYNONYMS = {"max_tokens_per_gpu": "model.max_seqlen_per_dp_cp_rank"}  # verl's name


@dataclass(frozen=True)
class Override:
    """`key=value`. From the command line, `value` is text that `parsed` reads by Hydra's grammar."""

    key: str
    value: Any
    file: str | None = None
    text: Any = None
    """From a file, `value` with its numbers and booleans as they were typed."""

    def __str__(self) -> str:
        """For messages and manifests, and so without a secret."""
        if self.file is None:
            return hide_secrets([f"{self.key}={self.value}"])[0]
        shown = without_secrets(self.value, self.key)
        return f"{self.key}: {self.typed() if shown == self.value else shown!r} (in {self.file})"

    def parsed(self) -> Any:
        return as_values(self.typed())

    def typed(self) -> Any:
        """The value with its numbers and booleans `Unquoted`, for a field's type to settle."""
        if self.file is not None:
            return unescaped(self.value if self.text is None else paired(self.text, self.value))
        from core_hooks.request.grammar import GrammarError, SweepError, parse_value

        quote = f"Quote text that has special characters: \"{self.key}='...'\"."
        try:
            return unescaped(parse_value(self.value))
        except GrammarError as error:
            cause = f": {error}" if str(self) == f"{self.key}={self.value}" else ""  # it would quote the secret
            raise MegaplugError(f"Cannot read {self}{cause}. {quote}") from None
        except SweepError:
            raise MegaplugError(
                f"{self} is a sweep, and a run takes one value. Write a list as [a,b]. {quote}"
            ) from None


def read_overrides(words: Sequence[str], files: Sequence[str | Path] = ()) -> tuple[list[Override], list[str]]:
    """Return one override a key, the last given, and a notice for each one that a later one replaced."""
    if words and isinstance(words, str):
        raise MegaplugError("The overrides are one string. Give a list, with one key=value in each item.")
    latest: dict[str, Override] = {}
    in_files = {file: _from_yaml(Path(file)) for file in files}
    notices = [f"{file} sets nothing." for file, overrides in in_files.items() if not overrides]
    for override in chain(*in_files.values(), map(_from_word, words)):
        earlier = latest.pop(override.key, None)
        if earlier and str(earlier.text or earlier.value) != str(override.text or override.value):
            notices.append(f"{override} replaces {earlier}.")
        latest[override.key] = override
    if unfilled := next((override for override in latest.values() if has_interpolation(override.value)), None):
        raise MegaplugError(
            f"{unfilled} has a ${{...}}, which nothing would fill in. Write the value itself, or let the shell "
            "expand it on the command line. For those very characters, write \\${...}."
        )
    return list(latest.values()), notices


def _from_word(word: str) -> Override:
    key, equals, value = word.partition("=")
    match = _KEY.fullmatch(key)
    if not equals or not match:
        raise MegaplugError(
            f"{hide_secrets([word])[0]!r} is not an override. Write key=value, as in train.train_iters=20 or key=null."
        )
    return Override(_SYNONYMS.get(match[1], match[1]), value)


def _from_yaml(file: Path) -> list[Override]:
    from core_hooks.request.override_files import read_settings

    overrides = [
        Override(_SYNONYMS.get(key, key), as_values(value), str(file), as_text(value))
        for key, value in read_settings(file)
    ]
    if twice := [key for key, count in Counter(override.key for override in overrides).items() if count > 1]:
        raise MegaplugError(f"{file}: {twice[0]} is set twice. Keep one.")
    return overrides
