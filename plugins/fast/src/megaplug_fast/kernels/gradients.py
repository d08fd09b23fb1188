"""Add weight gradients straight into the buffers that Core's data-parallel wrapper keeps."""

import torch
from torch import Tensor


def add_product(weight: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
    """The sum never passes through the inputs' narrower type."""
    if not weight.requires_grad:
        return
    total = weight.main_grad
    wider = {} if inputs.dtype == total.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, grad_output.t(), inputs, out=total, **wider)


def already_added(weight: Tensor) -> Tensor | None:
    """What to hand autograd instead. Core's hooks want a gradient to see, and this one takes no memory."""
    if not weight.requires_grad:
        return None
    weight.grad_added_to_main_grad = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


class Projection:
    """A linear layer's output that several operations each read a part of.

    Autograd would pad each part's gradient with zeros and add them up. Here each operation writes its own
    columns of `gradient`, and the one that runs first in the forward pass returns the whole.
    """

    def __init__(self, values: Tensor) -> None:
        self._like = {"size": values.shape, "dtype": values.dtype, "device": values.device}
        self._gradient: Tensor | None = None

    @property
    def gradient(self) -> Tensor:
        if self._gradient is None:
            self._gradient = torch.empty(**self._like)
        return self._gradient

    def take_gradient(self) -> Tensor:
        gradient, self._gradient = self.gradient, None
        return gradient
