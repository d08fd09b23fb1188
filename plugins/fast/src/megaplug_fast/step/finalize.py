"""Spare the end of each step two searches through a model of experts, which has tens of thousands of parameters.

The GPU has nothing left to do by then, if the host is what the step waits for. Each search is made once for a chunk.
"""

from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from core_hooks import Chunk
from megaplug_fast import upstream

_REPLICATED: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()
_ROUTERS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def shorten(chunk: Chunk) -> None:
    """Call it during the first pass, when the adapters are on."""
    if chunk not in _ROUTERS:
        _ROUTERS[chunk] = SimpleNamespace(modules=upstream.routers(chunk).__iter__)
        _patch()


@cache
def _patch() -> None:
    upstream.wrap_searches(_replicated, _reset)


def _replicated(search: Callable[[Any], Iterator[Tensor]], model: Any) -> Iterator[Tensor]:
    """The adapters that the experts of all ranks share."""
    for chunk in model if isinstance(model, list) else [model]:
        if upstream.unwrap(chunk) not in _ROUTERS:
            yield from search(chunk)
            continue
        if chunk not in _REPLICATED:
            _REPLICATED[chunk] = list(search(chunk))
        yield from _REPLICATED[chunk]


def _reset(reset: Callable[..., None], config: Any, model: list[Any]) -> None:
    """Core clears its tallies in any module that has them. Only routers do."""
    reset(config, [_ROUTERS.get(upstream.unwrap(chunk), chunk) for chunk in model])
