"""FP8 matrices, and their product by cuBLAS. Transformer Engine's call can add it to a total, and torch's cannot."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Fp8(NamedTuple):
    """A matrix is `values * scale`.

    The scale is a power of two. So BF16 holds the product exactly, and a weight rounds alike in any rank's share of its
    matrix, unless it is some 15,000 times smaller than the largest there.
    """

    values: Tensor
    scale: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        largest = torch.linalg.vector_norm(weight, torch.inf).float()
        scale = torch.exp2(torch.frexp(largest / torch.finfo(torch.float8_e4m3fn).max).exponent.float())
        return cls((weight / scale).to(torch.float8_e4m3fn), scale)


def product(left: Fp8, right: Fp8, into: Tensor | torch.dtype, exact_sums: bool) -> Tensor:
    """left @ right.T: added to a tensor, or as a new one of a type. Without `exact_sums`, the sums stay in the tensor
    cores, which drop low bits."""
    total, dtype = (into, into.dtype) if isinstance(into, Tensor) else (None, into)
    if not left.values.is_cuda:  # beside Triton's interpreter
        result = (left.values.float() * left.scale) @ (right.values.float() * right.scale).t()
        return result.to(dtype) if total is None else total.add_(result)
    gemm, wrap = _engine()
    options = {"out": total, "accumulate": total is not None, "use_split_accumulator": exact_sums}
    result = gemm(wrap(*right), wrap(*left), out_dtype=dtype, **options)[0]
    return result if total is None else total


@cache
def _engine() -> tuple[Callable[..., Any], Callable[[Tensor, Tensor], Any]]:
    from transformer_engine.pytorch.constants import TE_DType
    from transformer_engine.pytorch.cpp_extensions import general_gemm
    from transformer_engine.pytorch.tensor.storage.float8_tensor_storage import Float8TensorStorage

    def wrap(values: Tensor, scale: Tensor) -> Any:
        return Float8TensorStorage(data=values.view(torch.uint8), fp8_scale_inv=scale, fp8_dtype=TE_DType[values.dtype])

    return general_gemm, wrap
