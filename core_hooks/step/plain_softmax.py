"""The protocol `SoftmaxKernels` in plain PyTorch. Each function holds at most two FP32 copies of the logits."""

import torch
from torch import Tensor


def softmax_sums(logits: Tensor, temperature: float) -> Tensor:
    largest = logits.amax(1, keepdim=True).float()
    shifted = _shifted(logits, largest, temperature)
    exponentials = shifted.exp()
    return torch.stack([largest[:, 0], exponentials.sum(1), shifted.mul_(exponentials).sum(1)], 1)


def softmax_gradient(logits: Tensor, temperature: float, terms: Tensor, columns: Tensor, additions: Tensor) -> Tensor:
    largest, factor, slope = terms.split(1, dim=1)
    shifted = _shifted(logits, largest, temperature)
    # Most objectives only report the entropy, and then every slope is zero.
    factors = torch.addcmul(factor, slope, shifted) if slope.any() else factor
    return shifted.exp_().mul_(factors).scatter_add_(1, columns, additions).to(logits.dtype)


def _shifted(logits: Tensor, largest: Tensor, temperature: float) -> Tensor:
    """Return a new FP32 tensor. The subtraction also converts the logits."""
    shifted = logits - largest
    return shifted if temperature == 1 else shifted.div_(temperature)
