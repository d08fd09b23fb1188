"""The errors that users see without a traceback."""

import difflib
from collections.abc import Iterable


class MegaplugError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""


class AllRanksError(MegaplugError):
    """Every rank raises this together. From `on_step_start` or `on_validation_start`, it makes the run save first."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean a or b?" for the names nearest to `word`, or "" if none is near."""
    names = sorted(set(known))
    close = difflib.get_close_matches(word, names, n=3, cutoff=0.7)
    if close:
        scores = [difflib.SequenceMatcher(None, word, name).ratio() for name in close]
        close = [name for name, score in zip(close, scores, strict=True) if score > scores[0] - 0.05]
    else:
        close = [name for name in names if word and word.lower() in name.lower()][:3]
    return f" Did you mean {' or '.join(close)}?" if close else ""


def one_line(error: BaseException) -> str:
    """Describe an exception for a terminal. Anything but a `MegaplugError` is prefixed with its type."""
    if isinstance(error, MegaplugError):
        return str(error)
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
