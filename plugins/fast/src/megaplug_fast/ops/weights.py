"""The matrices behind a projection: one for all rows, or one for each expert. Frozen ones take no gradient."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megaplug_fast.kernels.fp8 import Fp8
from megaplug_fast.kernels.triton import grouped
from megaplug_fast.kernels.triton.low_rank import add_term
from megaplug_fast.kernels.triton.row_sums import sum_rows
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.kernels.triton.widen import widen
from megaplug_fast.ops.fp8 import stored
from megaplug_fast.ops.gradients import add_product
from megaplug_fast.ops.operand import Operand


class LowRank(NamedTuple):
    """An adapter's term of a product. It has a row of `narrow` for each row that is multiplied."""

    narrow: Tensor
    wide: Tensor


class Weights(Protocol):
    rounds: bool
    """Whether the products are in FP8, so that they can use an operand's peaks."""

    @property
    def trained(self) -> Sequence[Tensor]: ...

    @property
    def fans(self) -> tuple[int, int]:
        """How many rows are multiplied for each row of the input, and for each row of the output."""

    def multiply(self, x: Operand, term: LowRank | None, residual: Tensor | None, in_place: bool) -> Tensor:
        """residual + x @ weight.T + narrow @ wide.T. With `in_place`, the result may be `residual` itself."""

    def multiply_back(self, grad: Operand, term: LowRank | None) -> Tensor:
        """grad @ weight + narrow @ wide."""

    def add_gradient(self, grad: Operand, x: Operand) -> None: ...


class Dense:
    fans, rounds = (1, 1), False

    def __init__(self, weight: Tensor) -> None:
        self._weight, self.trained = weight, [weight] if weight.requires_grad else []

    @property
    def weight(self) -> Tensor:
        return self._weight

    def multiply(self, x: Operand, term: LowRank | None, residual: Tensor | None, in_place: bool) -> Tensor:
        if term and residual is not None:  # added by itself, most of the term would be rounded away
            return add_term(self._product(x, False, None), *term, residual)
        if term:
            return self._product(x, False, torch.mm(term.narrow, term.wide.t()))
        return self._product(x, False, residual if in_place or residual is None else residual.clone())

    def multiply_back(self, grad: Operand, term: LowRank | None) -> Tensor:
        return self._product(grad, True, torch.mm(*term) if term else None)

    def add_gradient(self, grad: Operand, x: Operand) -> None:
        add_product(self._weight, grad.rows, x.rows)

    def _product(self, x: Operand, back: bool, total: Tensor | None) -> Tensor:
        """It is added to `total` in place."""
        factors = x.rows, self.weight if back else self.weight.t()
        return torch.mm(*factors) if total is None else total.addmm_(*factors)


class Widened(Dense):
    """A frozen matrix in FP8, which is widened for each product and let go after it."""

    def __init__(self, weight: Tensor, held: Fp8) -> None:
        super().__init__(weight)
        self._held = held

    @property
    def weight(self) -> Tensor:
        return widen(*self._held, self._weight.dtype)


def dense(weight: Tensor) -> Dense:
    return Widened(weight, held) if (held := stored(weight)) else Dense(weight)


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


class Experts:
    """Expert matrices, with one micro-batch's routing."""

    rounds = False

    def __init__(self, matrices: ExpertMatrices, schedule: Schedule, fans: tuple[int, int]) -> None:
        self.matrices, self.schedule, self.fans, self.trained = matrices, schedule, fans, matrices.trained

    def multiply(self, x: Operand, term: LowRank | None, residual: Tensor | None, in_place: bool) -> Tensor:
        y = self._product(x, False, *(term.narrow, term.wide.t()) if term else (None, None))
        return y if self.fans[1] == 1 and residual is None else sum_rows(y, self.fans[1], base=residual)

    def multiply_back(self, grad: Operand, term: LowRank | None) -> Tensor:
        y = self._product(grad, True, *term or (None, None))
        return y if self.fans[0] == 1 else sum_rows(y, self.fans[0])

    def add_gradient(self, grad: Operand, x: Operand) -> None:
        if self.trained:
            grouped.add_gradients(self.matrices.gradients(), grad.rows, x.rows, self.fans[::-1], self.schedule)

    def _product(self, x: Operand, back: bool, low: Tensor | None, wide: Tensor | None) -> Tensor:
        return grouped.multiply(x.rows, self.fans[back], self.matrices.table, not back, self.schedule, low, wide)
