"""The matrices behind a projection: one for all rows, or one for each expert. Frozen ones take no gradient."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megaplug_fast.kernels.triton import grouped
from megaplug_fast.kernels.triton.low_rank import add_term
from megaplug_fast.kernels.triton.row_sums import sum_rows
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.kernels.triton.widen import widen
from megaplug_fast.ops.fp8 import Fp8, stored
from megaplug_fast.ops.gradients import add_product


class LowRank(NamedTuple):
    """An adapter's term of a product. It has a row of `narrow` for each row that is multiplied."""

    narrow: Tensor
    wide: Tensor


class Weights(Protocol):
    @property
    def trained(self) -> Sequence[Tensor]: ...

    @property
    def fans(self) -> tuple[int, int]:
        """How many rows are multiplied for each row of the input, and for each row of the output."""

    def multiply(self, x: Tensor, term: LowRank | None, residual: Tensor | None, in_place: bool) -> Tensor:
        """residual + x @ weight.T + narrow @ wide.T. With `in_place`, the result may be `residual` itself."""

    def multiply_back(self, grad: Tensor, term: LowRank | None) -> Tensor:
        """grad @ weight + narrow @ wide."""

    def add_gradient(self, grad: Tensor, x: Tensor) -> None: ...


class Dense:
    fans = (1, 1)

    def __init__(self, weight: Tensor) -> None:
        self._weight, self.trained = weight, [weight] if weight.requires_grad else []

    @property
    def weight(self) -> Tensor:
        return self._weight

    def multiply(self, x: Tensor, term: LowRank | None, residual: Tensor | None, in_place: bool) -> Tensor:
        if term and residual is not None:  # added by itself, most of the term would be rounded away
            return add_term(torch.mm(x, self.weight.t()), *term, residual)
        if term:
            return torch.mm(term.narrow, term.wide.t()).addmm_(x, self.weight.t())
        if residual is None:
            return torch.mm(x, self.weight.t())
        return residual.addmm_(x, self.weight.t()) if in_place else torch.addmm(residual, x, self.weight.t())

    def multiply_back(self, grad: Tensor, term: LowRank | None) -> Tensor:
        return torch.mm(*term).addmm_(grad, self.weight) if term else torch.mm(grad, self.weight)

    def add_gradient(self, grad: Tensor, x: Tensor) -> None:
        add_product(self._weight, grad, x)


class Fp8Dense(Dense):
    """A frozen matrix, which is widened for each product and let go after it."""

    def __init__(self, weight: Tensor, held: Fp8) -> None:
        super().__init__(weight)
        self._held = held

    @property
    def weight(self) -> Tensor:
        return widen(*self._held, self._weight.dtype)


def dense(weight: Tensor) -> Dense:
    return Fp8Dense(weight, held) if (held := stored(weight)) else Dense(weight)


class ExpertMatrices:
    """One linear layer of this rank's experts. Where its parameters lie is looked up once, and again if they move."""

    def __init__(self, parameters: Sequence[Tensor], watched: bool = True) -> None:
        """Each parameter that autograd is shown costs the host a hook. Unless Core has them `watched`, to start
        reducing a gradient as soon as it is complete, one stands for all."""
        self.trained, scales = [each for each in parameters if each.requires_grad][: None if watched else 1], None
        if held := list(filter(None, map(stored, parameters))):
            parameters, scales = [each.values for each in held], torch.stack([each.scale for each in held])
        self._parameters, self._table = parameters, grouped.Table.of(parameters, scales)

    @property
    def table(self) -> grouped.Table:
        if self._table.first.data_ptr() != self._parameters[0].data_ptr():
            self._table = grouped.Table.of(self._parameters)
        return self._table

    def gradients(self) -> grouped.Table:
        if self._gradients.first.data_ptr() != self._parameters[0].main_grad.data_ptr():
            del self._gradients
        return self._gradients

    @cached_property
    def _gradients(self) -> grouped.Table:
        return grouped.Table.of([each.main_grad for each in self._parameters])


class Experts(NamedTuple):
    """Expert matrices, with one micro-batch's routing."""

    matrices: ExpertMatrices
    schedule: Schedule
    fans: tuple[int, int]

    @property
    def trained(self) -> Sequence[Tensor]:
        return self.matrices.trained

    def multiply(self, x: Tensor, term: LowRank | None, residual: Tensor | None, in_place: bool) -> Tensor:
        y = grouped.multiply(x, self.fans[0], self.matrices.table, True, self.schedule, *term or (None, None))
        return y if self.fans[1] == 1 and residual is None else sum_rows(y, self.fans[1], base=residual)

    def multiply_back(self, grad: Tensor, term: LowRank | None) -> Tensor:
        y = grouped.multiply(grad, self.fans[1], self.matrices.table, False, self.schedule, *term or (None, None))
        return y if self.fans[0] == 1 else sum_rows(y, self.fans[0])

    def add_gradient(self, grad: Tensor, x: Tensor) -> None:
        if self.trained:
            grouped.add_gradients(self.matrices.gradients(), grad, x, self.fans[::-1], self.schedule)
