"""Cache three searches that Megatron makes through the whole model at the end of each step.

A MoE model has tens of thousands of parameters. Where CPU overhead limits a step, the GPU is idle during the searches.
"""

from collections.abc import Callable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from core_hooks import Chunk
from megaplug_fast import upstream

_EXPERT_ADAPTERS: WeakKeyDictionary[nn.Module, list[Tensor]] = WeakKeyDictionary()
_ROUTERS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
_TRAINED: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def cache_searches(chunk: Chunk) -> None:
    """Call it during the first forward pass, since the adapters have been added by then."""
    if chunk not in _ROUTERS:
        _ROUTERS[chunk] = SimpleNamespace(modules=upstream.routers(chunk).__iter__)
        _patch()


@cache
def _patch() -> None:
    upstream.wrap_searches(_expert_adapters, _reset_routers, _reduce_replicated)


def _expert_adapters(search: Callable[[Any], Iterator[Tensor]], model: Any) -> Iterator[Tensor]:
    """Yield the adapters that the experts of all the EP ranks share."""
    for chunk in model if isinstance(model, list) else [model]:
        if upstream.unwrap(chunk) not in _ROUTERS:
            yield from search(chunk)
            continue
        if chunk not in _EXPERT_ADAPTERS:
            _EXPERT_ADAPTERS[chunk] = list(search(chunk))
        yield from _EXPERT_ADAPTERS[chunk]


def _reset_routers(reset: Callable[..., None], config: Any, model: list[Any]) -> None:
    """Core clears the token counts of any module that has them. Only routers do, so it is shown only those."""
    reset(config, [_ROUTERS.get(upstream.unwrap(chunk), chunk) for chunk in model])


def _reduce_replicated(reduce: Callable[..., None], model: list[Any], *others: Any, **options: Any) -> None:
    """Core looks through the trained parameters for those of which each TP rank has a copy."""
    for chunk in model:
        if chunk not in _TRAINED and upstream.unwrap(chunk) in _ROUTERS:
            trained = [(name, each) for name, each in chunk.named_parameters() if each.requires_grad]
            _TRAINED[chunk] = SimpleNamespace(named_parameters=trained.__iter__, ddp_config=chunk.ddp_config)
    reduce([_TRAINED.get(chunk, chunk) for chunk in model], *others, **options)
