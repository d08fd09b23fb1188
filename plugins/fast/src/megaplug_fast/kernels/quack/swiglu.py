"""SwiGLU inside the matrix products on either side of it. BF16 only.

Only the gate and the activation's result are kept. The backward pass needs the value times SiLU's slope, and gets it
from those two: silu'(g) / silu(g) = 1 / g + 1 - sigmoid(g).
"""

from typing import Any

from cutlass import cute
from quack.activation import sigmoid
from quack.epilogue.frontend import gemm_epilogue
from quack.epilogue.math import unpack
from quack.epilogue.ops import TileLoad
from torch import Tensor

_FORWARD = {"tile_M": 128, "tile_N": 192, "cluster_M": 1, "cluster_N": 2, "pingpong": True}
_BACKWARD = {"tile_M": 128, "tile_N": 192, "cluster_M": 2, "cluster_N": 1, "pingpong": True}


def swiglu(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gate and the activation's result. `weight` holds the gate's rows, then the value's."""
    gate, inner = (x.new_empty(len(x), len(weight) // 2) for _ in range(2))
    outputs = {"gate": gate, "inner": inner}
    _activate.gemm(x.detach(), weight.detach(), None, epi_args=outputs, concat_layout=("B",), **_FORWARD)
    return gate, inner


def swiglu_backward(grad: Tensor, weight: Tensor, gate: Tensor, inner: Tensor) -> Tensor:
    """From the gradient of `inner` times `weight` transposed, to those of the gate and the value, side by side."""
    both = gate.new_empty(len(gate), 2 * gate.size(1))
    grad_gate, grad_value = both.chunk(2, dim=1)
    others = {"inner": inner, "grad_value": grad_value}
    _differentiate.gemm(grad, weight.detach().t(), grad_gate, gate, epi_args=others, **_BACKWARD)
    return both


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
