"""Weights whose products are in FP8, with current scaling: E4M3 for weights and inputs, and E5M2 for gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaplug_fast.kernels.fp8 import Fp8, product
from megaplug_fast.kernels.triton import grouped
from megaplug_fast.kernels.triton.cast import MULTIPLE, cast, transpose
from megaplug_fast.kernels.triton.grouped import Table
from megaplug_fast.kernels.triton.schedule import Schedule
from megaplug_fast.ops.fp8 import stored
from megaplug_fast.ops.operand import Operand
from megaplug_fast.ops.weights import Dense, ExpertMatrices, Experts

FORWARD, BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2


def can_round(matrix: Tensor) -> bool:
    return not any(side % MULTIPLE for side in matrix.shape)


class Fp8Copies:
    """A layer's matrices in FP8, as they are and transposed. They are made again whenever the weights have `changed`.

    Matrices that are held in FP8 alone are there to save memory, so their transposes last for one product.
    """

    def __init__(self, source: Callable[[], Table], changed: Callable[[], bool]) -> None:
        self._source, self._changed, self._held = source, changed, source().scales is not None
        self._both: list[Table] = []

    def straight(self) -> Table:
        return self._source() if self._held else self._fresh()[0]

    def turned(self) -> Table:
        if self._held:
            return Table.stacked(transpose(source := self._source()), source.scales)
        return self._fresh()[1]

    def _fresh(self) -> list[Table]:
        if self._changed() or not self._both:
            self._both.clear()
            *both, scales = cast(self._source(), FORWARD, True, True)
            self._both = [Table.stacked(each, scales) for each in both]
        return self._both


class Fp8Dense(Dense):
    """As in Transformer Engine, only the forward product takes the tensor cores' quicker sums."""

    rounds = True

    def __init__(self, weight: Tensor, changed: Callable[[], bool]) -> None:
        super().__init__(weight)
        table = (held := stored(weight)) and Table.alone(held.values, held.scale.reshape(1))
        self._copies = Fp8Copies(lambda: table or Table.alone(weight.detach()), changed)

    def factors(self, x: Operand) -> tuple[Fp8, Fp8]:
        """Those of `multiply`: the first times the second's transpose."""
        return x.rounded(FORWARD, x.lasts and bool(self.trained)), _lone(self._copies.straight())

    def factors_back(self, grad: Operand) -> tuple[Fp8, Fp8]:
        return grad.rounded(BACKWARD, bool(self.trained)), _lone(self._copies.turned())

    def add_gradient(self, grad: Operand, x: Operand) -> None:
        if self.trained:
            product(grad.turned(BACKWARD), x.turned(FORWARD), self._weight.main_grad, True)

    def _product(self, x: Operand, back: bool, total: Tensor | None) -> Tensor:
        factors = self.factors_back(x) if back else self.factors(x)
        return product(*factors, x.rows.dtype if total is None else total, back)


def _lone(table: Table) -> Fp8:
    assert table.scales is not None
    return Fp8(table.first, table.scales)


class Fp8Experts(Experts):
    """The weights' gradients keep the model's precision: an expert's rows lie scattered, and have no transpose."""

    rounds = True

    def __init__(self, matrices: ExpertMatrices, schedule: Schedule, fans: tuple[int, int], copies: Fp8Copies) -> None:
        super().__init__(matrices, schedule, fans)
        self._copies = copies

    def _product(self, x: Operand, back: bool, low: Tensor | None, wide: Tensor | None) -> Tensor:
        table = self._copies.turned() if back else self._copies.straight()
        values, scale = x.rounded(BACKWARD if back else FORWARD)
        return grouped.multiply(values, self.fans[back], table, True, self.schedule, low, wide, (scale, x.rows.dtype))
