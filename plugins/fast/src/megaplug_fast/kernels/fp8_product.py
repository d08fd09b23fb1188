"""A product of two FP8 matrices, by cuBLAS. Transformer Engine's call can add it to a total, and torch's cannot."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

type Scaled = tuple[Tensor, Tensor]
"""Values, and the one number that they are to be multiplied by."""


def product(left: Scaled, right: Scaled, into: Tensor | torch.dtype, exact_sums: bool) -> Tensor:
    """left @ right.T: added to a tensor, or as a new one of a type. Without `exact_sums`, the sums stay in the tensor
    cores, which drop low bits."""
    total, dtype = (into, into.dtype) if isinstance(into, Tensor) else (None, into)
    if not left[0].is_cuda:  # beside Triton's interpreter
        result = (left[0].float() * left[1]) @ (right[0].float() * right[1]).t()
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
