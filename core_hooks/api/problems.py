"""Collect problems, so that the user sees them all at once."""

import contextlib
from collections.abc import Iterator

from core_hooks.api.errors import MegaplugError


class Problems(list[str]):
    @contextlib.contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except MegaplugError as error:
            self.append(str(error))

    def raise_if_any(self) -> None:
        if len(self) > 1:
            raise MegaplugError("\n- ".join([f"{len(self)} problems:", *(each.replace("\n", "\n  ") for each in self)]))
        if self:
            raise MegaplugError(self[0])
