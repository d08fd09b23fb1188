"""Add weight gradients straight into the buffers that Core's data-parallel wrapper keeps."""

import torch
from torch import Tensor


def add_product(weight: Tensor, grad_output: Tensor, inputs: Tensor, scale: float = 1) -> None:
    """The sum never passes through the inputs' narrower type."""
    if weight.requires_grad:
        total = weight.main_grad
        torch.addmm(total, grad_output.t(), inputs, alpha=scale, out=total, **widened(inputs, total.dtype))


def add_to_rows(weight: Tensor, rows: Tensor, terms: Tensor) -> None:
    """Terms for the same row are summed first, so that a BF16 gradient is rounded only once."""
    slots = rows.new_empty(len(weight)).scatter_(0, rows, torch.arange(len(rows), device=rows.device))[rows]
    weight.main_grad[rows] += torch.zeros_like(terms).index_add_(0, slots, terms)[slots]


def widened(operand: Tensor, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The option that makes a product come out in `dtype`. A CPU has none, and needs none in FP32."""
    return {} if operand.dtype == dtype else {"out_dtype": dtype}


def add_partials(weight: Tensor, partials: Tensor | None) -> Tensor | None:
    """Finish a small weight's gradient from a kernel's partial sums, and return what to hand autograd."""
    if partials is None or not weight.requires_grad:
        return None
    from megaplug_fast.kernels.triton.partials import add_up  # the fused loss runs without Triton

    if not weight.is_leaf:  # a context-parallel rank's cut of the parameter
        return partials.sum(0).view_as(weight).to(weight.dtype)
    add_up(partials, weight.main_grad)
    return already_added(weight)


def already_added(weight: Tensor) -> Tensor | None:
    """What to hand autograd instead. Core's hooks want a gradient to see, and this one takes no memory."""
    if not weight.requires_grad:
        return None
    weight.grad_added_to_main_grad = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


class SharedGradient:
    """The gradient of a projection's output that several operations each read a part of.

    Autograd would pad each part's gradient with zeros and add them up. Here each operation writes its own
    columns of `values`, and the one that runs first in the forward pass returns the whole.
    """

    def __init__(self, projected: Tensor) -> None:
        self._like = {"size": projected.shape, "dtype": projected.dtype, "device": projected.device}
        self._values: Tensor | None = None

    @property
    def values(self) -> Tensor:
        if self._values is None:
            self._values = torch.empty(**self._like)
        return self._values

    def take(self) -> Tensor:
        values, self._values = self.values, None
        return values
