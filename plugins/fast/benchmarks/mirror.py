"""Make this process the first of several ranks, whose peers are its mirror images.

Whatever it would receive is its own data, at once. Shapes, kernels, CPU overhead and memory are therefore a real
rank's, while the network costs nothing and the computed values mean nothing.
"""

import os
from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_is_mirrored = False


def wrap_collectives() -> None:
    """Call this before importing Megatron, which binds collectives as it loads. They work as ever until mirrored."""
    import torch.distributed as dist

    reflections = dict.fromkeys(("all_gather_into_tensor", "all_to_all_single", "reduce_scatter_tensor"), _reflect)
    reflections |= {"all_gather_object": _reflect_object, "batch_isend_irecv": _reflect_ring}
    for name, reflection in reflections.items():
        setattr(dist, name, _either(getattr(dist, name), reflection))


def become_first_of(ranks: int) -> None:
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    global _is_mirrored
    _is_mirrored = True
    # No peer connects to the store. The kernel picks its port, so that several jobs can wait for their turn.
    os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    init_process_group = dist.init_process_group
    new_group = dist.new_group
    dist.init_process_group = lambda *_, **__: init_process_group("fake", world_size=ranks, rank=0, store=FakeStore())
    dist.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")


def _either(real: Callable[..., Any], reflection: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(real)(lambda *args, **kwargs: (reflection if _is_mirrored else real)(*args, **kwargs))


def _reflect(received: "Tensor", sent: "Tensor", *_: Any, async_op: bool = False, **__: Any) -> Any:
    """Fill `received` with copies of `sent`, unless that is a part of it already, as in the optimizer."""
    if received.untyped_storage().data_ptr() != sent.untyped_storage().data_ptr():
        target = received.detach().view(-1)
        source = sent.detach().reshape(-1)
        source = source if len(source) else source.new_zeros(1)
        copies, rest = divmod(len(target), len(source))
        if copies:
            target[: len(target) - rest].view(copies, -1).copy_(source)
        if rest:
            target[-rest:].copy_(source[:rest])
    return SimpleNamespace(wait=lambda *_: True) if async_op else None


def _reflect_object(received: list[Any], sent: Any, group: Any = None) -> None:
    received[:] = [sent for _ in received]


def _reflect_ring(operations: list[Any]) -> list[Any]:
    """Context-parallel attention passes keys and values to a neighbour, and takes the other neighbour's."""
    sent = [operation.tensor for operation in operations if operation.op.__name__ == "isend"]
    received = [operation.tensor for operation in operations if operation.op.__name__ != "isend"]
    return [_reflect(*pair, async_op=True) for pair in zip(received, sent, strict=True)]
