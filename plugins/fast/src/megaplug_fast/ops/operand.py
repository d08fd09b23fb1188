"""The rows that a projection's products read."""

import torch
from torch import Tensor

from megaplug_fast.kernels.fp8 import Fp8
from megaplug_fast.kernels.triton.cast import cast
from megaplug_fast.kernels.triton.grouped import Table


class Operand:
    """An input or a gradient. If products are in FP8, it is rounded at the first of them."""

    __slots__ = ("_peaks", "_turned", "lasts", "rows")

    def __init__(
        self, rows: Tensor | None, peaks: Tensor | None = None, lasts: bool = False, turned: Fp8 | None = None
    ) -> None:
        """`peaks` are the largest magnitudes that the rows' kernel met. It `lasts` if it will also make the weight's
        gradient. With `turned`, that needs no rows."""
        self.rows, self._peaks, self.lasts, self._turned = rows, peaks, lasts, turned

    def rounded(self, dtype: torch.dtype, turn: bool = False) -> Fp8:
        """With `turn`, the same pass makes what `turned` returns."""
        straight, turned, scale = cast(Table.alone(self.rows), dtype, True, turn, self._peaks)
        self._turned = Fp8(turned, scale) if turn else None
        return Fp8(straight, scale)

    def turned(self, dtype: torch.dtype) -> Fp8:
        """The transpose."""
        return self._turned or Fp8(*cast(Table.alone(self.rows), dtype, False, True, self._peaks)[1:])

    @property
    def kept(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The transpose, if it has been made."""
        return self._turned or (None, None)
