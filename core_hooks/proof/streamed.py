"""A streamed weight stays on the CPU in its stored dtype, and acts as an FP32 tensor on the device that computes.

A GEMM converts it a block of rows at a time. So neither a large layer nor the head is ever whole in FP32.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

type Transform = Callable[[Tensor], Tensor]

MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_VIEWS = (Tensor.t, Tensor.transpose, Tensor.detach, Tensor.T.__get__, Tensor.mT.__get__, Tensor.data.__get__)  # type: ignore[attr-defined]
_SIZES = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point)
_BLOCK_ELEMENTS = {"cpu": 2**22, "cuda": 2**25}


class StreamedMatrix(Tensor):
    _stored: Tensor
    _target: torch.device
    _transforms: tuple[Transform, ...]

    @classmethod
    def of(cls, stored: Tensor, device: torch.device, *transforms: Transform) -> Self:
        """Each block goes through the `transforms` once it is in FP32."""
        matrix = stored.detach().as_subclass(cls)
        matrix._stored = stored.detach()
        matrix._target = device
        matrix._transforms = transforms
        return matrix

    def then(self, transform: Transform) -> Self:
        return self.of(self._stored, self._target, *self._transforms, transform)

    def whole(self) -> Tensor:
        return self._transformed(self._stored.to(self._target).float())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        second: Any = args[1] if len(args) > 1 else None
        if isinstance(second, cls) and not isinstance(first, cls):
            if func is functional.linear:
                return second._linear(first, *args[2:], **kwargs)
            if func in MATMULS and second._stored.ndim == 2:
                return second._viewed(second._stored.t())._linear(first)
            if func is functional.embedding:
                return second._viewed(second._stored[first.cpu()]).whole()
        if isinstance(first, cls):
            if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
                return torch.float32
            if func == Tensor.device.__get__:
                return first._target
            if func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
                return None  # PEFT freezes every weight, and this one is frozen already.
            if func in _VIEWS:
                return first._viewed(func(first._stored, *args[1:], **kwargs))
            if func is Tensor.__getitem__:  # This takes one expert's matrix, or an embedding's rows.
                picked = first._viewed(first._stored[tree_map_only(Tensor, Tensor.cpu, second)])
                return picked if first._stored.ndim == 3 else picked.whole()
            if func in _SIZES or getattr(func, "__name__", "") == "__get__":
                return func(first._stored, *args[1:], **kwargs)
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, view: Tensor) -> Self:
        return self.of(view, self._target, *self._transforms)

    def _transformed(self, block: Tensor) -> Tensor:
        for transform in self._transforms:
            block = transform(block)
        return block

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        output = torch.cat([functional.linear(x, block) for block in self._blocks()], dim=-1)
        return output if bias is None else output + bias

    def _blocks(self) -> Iterator[Tensor]:
        """A block is valid only until the next. They share one buffer, since fresh pages cost more than the GEMM."""
        elements = max(_BLOCK_ELEMENTS[self._target.type], self._stored.size(1))
        on_cpu = self._target.type == "cpu"
        buffer = _buffer(elements, torch.float32 if on_cpu else self._stored.dtype, pinned=not on_cpu)
        for rows in self._stored.split(elements // self._stored.size(1)):
            staged = buffer[: rows.numel()].view(rows.shape).copy_(rows)
            yield self._transformed(staged.to(self._target).float())


@cache
def _buffer(elements: int, dtype: torch.dtype, *, pinned: bool) -> Tensor:
    return torch.empty(elements, dtype=dtype, device="cpu", pin_memory=pinned)
