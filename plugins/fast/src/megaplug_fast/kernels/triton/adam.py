"""AdamW in one pass, from the unscaled gradient to the model's narrower copy of the weight."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def update(weight: Tensor, copy: Tensor | None, state: dict[str, Tensor], group: dict[str, Any], scale: Tensor) -> None:
    """`state` and `group` are as in Transformer Engine's FusedAdam. The gradient counts `scale` times."""
    betas, count = group["betas"], weight.numel()
    seen = [1 - beta ** int(group["step"]) if group["bias_correction"] else 1 for beta in betas]
    numbers = (group["lr"], group["weight_decay"], group["eps"], *(1 - beta for beta in betas), *seen)
    tensors = (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], copy, scale)
    _update[(triton.cdiv(count, _BLOCK),)](*tensors, count, *map(float, numbers), _BLOCK, num_warps=8)


@triton.jit
def _update(
    weights: tl.tensor, grads: tl.tensor, means: tl.tensor, squares: tl.tensor, copies: tl.tensor, scale: tl.tensor,
    count: tl.tensor, rate: tl.tensor, decay: tl.tensor, eps: tl.tensor, new1: tl.tensor, new2: tl.tensor,
    seen1: tl.tensor, seen2: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    weight, grad = tl.load(weights + at, inside, other=0), tl.load(grads + at, inside, other=0) * tl.load(scale)
    mean, square = tl.load(means + at, inside, other=0), tl.load(squares + at, inside, other=0)
    mean += new1 * (grad - mean)
    square += new2 * (grad * grad - square)
    weight -= rate * (mean / seen1 / (tl.sqrt(square / seen2) + eps) + decay * weight)
    tl.store(weights + at, weight, inside)
    tl.store(means + at, mean, inside)
    tl.store(squares + at, square, inside)
    if copies is not None:
        tl.store(copies + at, weight, inside)
