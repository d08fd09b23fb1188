"""`kernels.triton.softmax` in plain torch, for the CPU."""

import torch
from torch import Tensor


def log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1)


def overwrite_with_gradient(logits: Tensor, normalizers: Tensor, targets: Tensor, scales: Tensor) -> None:
    hit = torch.arange(logits.size(1), device=logits.device) == targets[:, None]
    logits.copy_(((logits.float() - normalizers[:, None]).exp() - hit.float()) * scales[:, None])
