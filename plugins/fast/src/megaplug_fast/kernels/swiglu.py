"""A SwiGLU block whose activation happens inside the matrix products, on QuACK.

Only the gate and the activation's result are kept. The backward pass needs the value times SiLU's slope, and gets it
from those two: silu'(g) / silu(g) = 1 / g + 1 - sigmoid(g).
"""

from typing import Any

import torch
from cutlass import cute
from quack.activation import sigmoid
from quack.epilogue.frontend import gemm_epilogue
from quack.epilogue.math import unpack
from quack.epilogue.ops import TileLoad
from torch import Tensor

from megaplug_fast.kernels.gradients import add_product, already_added

_FORWARD = {"tile_M": 128, "tile_N": 192, "cluster_M": 1, "cluster_N": 2, "pingpong": True}
_BACKWARD = {"tile_M": 128, "tile_N": 192, "cluster_M": 2, "cluster_N": 1, "pingpong": True}


def swiglu_block(x: Tensor, first: Tensor, second: Tensor, residual: Tensor) -> Tensor:
    """`first` holds the gate's rows, then the value's. The result is added to `residual` in place. BF16 only."""
    return _Block.apply(x, first, second, residual)


@gemm_epilogue(outputs=("gate", "inner"), mode="acc_pair")
def _activate(acc: Any) -> dict[str, Any]:
    gate, value = unpack(acc)
    gate = gate + 1e-20  # changes only a zero, which the backward pass could not divide by
    return {"gate": gate, "inner": gate * sigmoid(gate) * value}


@gemm_epilogue(outputs=("grad_value",), ops={"inner": TileLoad("inner")})
def _differentiate(acc: Any, c: Any, inner: Any) -> dict[str, Any]:
    """QuACK calls the gate `c` and its gradient `D`."""
    opened = sigmoid(c)
    return {"D": acc * (inner * (cute.arch.rcp_approx(c) + (1.0 - opened))), "grad_value": acc * (c * opened)}


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, second: Tensor, residual: Tensor) -> Tensor:
        gate, inner = (x.new_empty(len(x), second.size(1)) for _ in range(2))
        outputs = {"gate": gate, "inner": inner}
        _activate.gemm(x.detach(), first.detach(), None, epi_args=outputs, concat_layout=("B",), **_FORWARD)
        ctx.save_for_backward(x, gate, inner)
        ctx.weights = first, second
        ctx.mark_dirty(residual)
        return residual.addmm_(inner, second.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, inner), (first, second), grad = ctx.saved_tensors, ctx.weights, grad.contiguous()
        both = x.new_empty(len(x), len(first))
        grad_gate, grad_value = both.chunk(2, dim=1)
        others = {"inner": inner, "grad_value": grad_value}
        _differentiate.gemm(grad, second.detach().t(), grad_gate, gate, epi_args=others, **_BACKWARD)
        add_product(second, grad, inner)
        grad_x = both @ first
        add_product(first, both, x)
        return grad_x, already_added(first), already_added(second), grad
