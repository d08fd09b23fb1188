"""What this plugin declares to megaplug."""

from collections.abc import Iterator

from core_hooks import Objective, hookimpl


@hookimpl
def megaplug_objectives() -> Iterator[Objective]:
    yield from ()
