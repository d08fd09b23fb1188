"""The kernels of `swiglu` on FP8 factors. Each also notes the largest magnitudes of the result that is rounded next.

Their sums stay in the tensor cores: a second set of accumulators would not fit beside these tiles.
"""

from typing import Any

import torch
from cutlass import cute
from quack.activation import sigmoid
from quack.epilogue.frontend import gemm_epilogue
from quack.epilogue.math import unpack
from quack.epilogue.ops import ColVecReduce, Scalar, TileLoad
from torch import Tensor

from megaplug_fast.kernels.fp8 import Fp8

FORWARD = {"tile_M": 128, "tile_N": 192, "cluster_M": 1, "cluster_N": 2, "pingpong": True}
BACKWARD = {"tile_M": 128, "tile_N": 192, "cluster_M": 2, "cluster_N": 1, "pingpong": True}
_QUICK_SUMS = (("fp8_slow_accum", False),)
_SCALES = {"left": Scalar("left"), "right": Scalar("right")}
_PEAKS = {"peaks": ColVecReduce("peaks", combine="max_abs")}


def swiglu(x: Fp8, weight: Fp8) -> tuple[Tensor, Tensor, Tensor]:
    """The gate, the activation's result, and the peaks of that."""
    gate, inner = (x.values.new_empty(len(x.values), len(weight.values) // 2, dtype=torch.bfloat16) for _ in range(2))
    others = _shared(x, weight, FORWARD) | {"gate": gate, "inner": inner}
    _activate.gemm(
        x.values, weight.values, None, epi_args=others, concat_layout=("B",), post_init_attrs=_QUICK_SUMS, **FORWARD
    )
    return gate, inner, others["peaks"]


def swiglu_backward(grad: Fp8, turned: Fp8, gate: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gate and the value, side by side, and their peaks. `turned` is the weight's transpose."""
    both = gate.new_empty(len(gate), 2 * gate.size(1))
    grad_gate, grad_value = both.chunk(2, dim=1)
    others = _shared(grad, turned, BACKWARD) | {"inner": inner, "grad_value": grad_value}
    _differentiate.gemm(
        grad.values, turned.values, grad_gate, gate, epi_args=others, post_init_attrs=_QUICK_SUMS, **BACKWARD
    )
    return both, others["peaks"]


def _shared(left: Fp8, right: Fp8, tiles: dict[str, Any]) -> dict[str, Tensor]:
    peaks = left.scale.new_empty(len(left.values), -(-len(right.values) // tiles["tile_N"]))
    return {"left": left.scale, "right": right.scale, "peaks": peaks}


@gemm_epilogue(outputs=("gate", "inner"), ops=_SCALES, reduces=_PEAKS, mode="acc_pair")
def _activate(acc: Any, left: Any, right: Any) -> dict[str, Any]:
    gate, value = unpack(acc)
    gate = gate * (left * right) + 1e-20
    inner = gate * sigmoid(gate) * (value * (left * right))
    return {"gate": gate, "inner": inner, "peaks": (inner, inner)}


@gemm_epilogue(outputs=("grad_value",), ops={"inner": TileLoad("inner"), **_SCALES}, reduces=_PEAKS)
def _differentiate(acc: Any, c: Any, inner: Any, left: Any, right: Any) -> dict[str, Any]:
    grad, opened = acc * (left * right), sigmoid(c)
    grad_gate, grad_value = grad * (inner * (cute.arch.rcp_approx(c) + (1.0 - opened))), grad * (c * opened)
    return {"D": grad_gate, "grad_value": grad_value, "peaks": cute.arch.fmax(grad_gate, grad_value, abs=True)}
