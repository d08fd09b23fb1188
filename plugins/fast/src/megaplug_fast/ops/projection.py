"""A linear layer as the fused layers see it: its weights, its adapter, and its split over tensor-parallel ranks.

Bridge also splits an adapter, and sends activations between its two matrices. Here the one matrix that a rank lacks
parts of is gathered instead. The rank then has an ordinary adapter on its share of the layer, whose term travels with
the layer's own.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from megaplug_fast.kernels.fp8 import Fp8
from megaplug_fast.ops import collectives
from megaplug_fast.ops.collectives import Pending
from megaplug_fast.ops.gradients import add_product, already_added, widened
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.weights import LowRank, Weights


class Output(Enum):
    """What becomes of a residual branch's result."""

    NEW = auto()
    IN_PLACE = auto()
    """Nothing else reads the residual, so the result may take its place."""
    UNREAD = auto()
    """The pass is a recomputation, which needs only what the backward pass reads. The last product is left out."""


class Adapter(NamedTuple):
    """Adds scale * x @ down.T @ up.T."""

    down: Tensor
    up: Tensor
    scale: float = 1


class Split(NamedTuple):
    group: ProcessGroup
    column: bool
    """Whether each rank has a part of the outputs. If not, it has a part of the inputs."""
    sequence_parallel: bool


class Projection(NamedTuple):
    weights: Weights
    adapter: Adapter | None = None
    split: Split | None = None

    @property
    def trained(self) -> Sequence[Tensor]:
        """The parameters to show autograd, so that Core learns when their gradients are complete."""
        return [*self.weights.trained, *self.adapter[:2]] if self.adapter else self.weights.trained

    def added(self) -> list[Tensor | None]:
        """What to hand autograd for `trained`."""
        return [already_added(each) for each in self.trained]

    def local_adapter(self) -> Adapter | None:
        """The adapter of this rank's share of the layer, with its scale inside `up`."""
        if self.adapter is None:
            return None
        down, up, scale = self.adapter
        if self.split and self.split.column:
            down = collectives.all_gather(down.detach(), self.split.group)()
        elif self.split:
            up = collectives.all_gather(up.detach(), self.split.group)()
        return Adapter(down, up if scale == 1 else up * scale)

    def whole_input(self, x: Tensor, training: bool) -> Callable[[], Operand]:
        if self._gathers(column=True):
            whole = collectives.all_gather(x, self.split.group)
            return lambda: Operand(whole())
        return lambda: Operand(x, lasts=training)

    def kept(self, x: Tensor | None, whole: Operand) -> tuple[Tensor | None, ...]:
        """The three tensors to save of an input, once `output` has read it. FP8's transpose can stand in for it."""
        turned, scale = whole.kept
        return x if self.adapter or (self.trained and turned is None) else None, turned, scale

    def input_again(self, x: Tensor | None, turned: Tensor | None, scale: Tensor | None) -> Callable[[], Operand]:
        """The whole input, from what was kept of it."""
        if x is None or turned is not None:
            return lambda: Operand(x, turned=None if turned is None else Fp8(turned, scale))
        return self.whole_input(x, False)

    def whole_gradient(self, grad: Tensor) -> Operand:
        grad = grad.contiguous()
        return Operand(collectives.all_gather(grad, self.split.group)() if self._gathers(column=False) else grad)

    def narrow(self, x: Operand, local: Adapter | None) -> Tensor | None:
        """The whole input between the adapter's two matrices."""
        return local and _repeated(torch.mm(x.rows, local.down.t()), self.weights.fans[0])

    def narrow_gradient(self, grad: Operand, local: Adapter | None) -> Tensor | None:
        return local and _repeated(torch.mm(grad.rows, local.up), self.weights.fans[1])

    def output(
        self, x: Operand, term: LowRank | None, residual: Tensor | None = None, use: Output = Output.NEW
    ) -> Tensor:
        """Of the whole input."""
        if use is Output.UNREAD and residual is not None:
            return residual
        if not self.split or self.split.column:
            return self.weights.multiply(x, term, residual, use is Output.IN_PLACE)
        y = self._summed(self.weights.multiply(x, term, None, False))()
        return y if residual is None else y.add_(residual)

    def input_gradient(self, grad: Operand, term: LowRank | None) -> Pending:
        """Of the whole gradient."""
        grad_x = self.weights.multiply_back(grad, term)
        return self._summed(grad_x) if self.split and self.split.column else collectives.ready(grad_x)

    def add_gradients(self, grad: Operand, x: Operand, narrow: Tensor | None, grad_narrow: Tensor | None) -> None:
        """Of the whole gradient and the whole input."""
        self.weights.add_gradient(grad, x)
        if self.adapter:
            (down, up, scale), fans, column = self.adapter, self.weights.fans, self.split and self.split.column
            self._add(down, _merged(grad_narrow, fans[0]), x.rows, 1, gathered=column is True)
            self._add(up, grad.rows, _merged(narrow, fans[1]), scale, gathered=column is False)

    def _add(self, weight: Tensor, grad: Tensor, x: Tensor, scale: float, gathered: bool) -> None:
        if self.split and gathered:
            partial = torch.mm(grad.t(), x, **widened(x, weight.main_grad.dtype))
            weight.main_grad.add_(collectives.reduce_scatter(partial, self.split.group)(), alpha=scale)
        else:
            add_product(weight, grad, x, scale)

    def _gathers(self, column: bool) -> bool:
        return bool(self.split and self.split.sequence_parallel and self.split.column == column)

    def _summed(self, x: Tensor) -> Pending:
        assert self.split
        return (collectives.reduce_scatter if self.split.sequence_parallel else collectives.all_reduce)(
            x, self.split.group
        )


def _repeated(narrow: Tensor, fan: int) -> Tensor:
    return narrow if fan == 1 else narrow.repeat_interleave(fan, 0)


def _merged(narrow: Tensor, fan: int) -> Tensor:
    return narrow if fan == 1 else narrow.unflatten(0, (-1, fan)).sum(1)
