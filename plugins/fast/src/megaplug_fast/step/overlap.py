"""Tell the experts whether Core starts to reduce gradients during the backward pass."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from core_hooks import Chunk
from megaplug_fast import upstream

_EARLY: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    def noting(state: Any, batches: Any, model: Any, *rest: Any) -> Any:
        _EARLY[upstream.unwrap(model)] = upstream.reduces_early(model)
        return step(state, batches, model, *rest)

    return noting


def may_reduce_early(chunk: Chunk) -> bool:
    return _EARLY.get(chunk, True)
