"""The readers' errors name flags of `data pack`. A run has settings in their place."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from core_hooks import MegaplugError

_SETTINGS = {
    "--chat-template": "dataset.chat_template=FILE",
    "--column": "dataset.columns.PART=NAME",
    "--encoding": "dataset.encoding=NAME",
}


@contextmanager
def naming_settings() -> Iterator[None]:
    try:
        yield
    except MegaplugError as error:
        flags = dict.fromkeys(re.findall("|".join(_SETTINGS), str(error)))
        if not flags:
            raise
        swaps = " and ".join(f"{_SETTINGS[flag]} for {flag}" for flag in flags)
        raise MegaplugError(f"{error} In `train` and `run`, write {swaps}.") from error
