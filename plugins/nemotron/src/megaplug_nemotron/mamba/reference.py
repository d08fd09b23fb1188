"""Mamba-2 in plain PyTorch. Tensors are [batch, time, ...].

`samples` numbers each token's sample, rising along the row. None makes each row one sample. The boundaries
act as masks, so an empty sample needs no special case and nothing waits for the GPU.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def mix(
    projected: Tensor,
    kernel: Tensor,
    bias: Tensor,
    step_bias: Tensor,
    rate: Tensor,
    skip: Tensor,
    *,
    groups: int,
    samples: Tensor | None,
    head_size: int,
    chunk_size: int,
) -> Tensor:
    """From the input projection (gate, x, B, C and dt side by side) to the gated output, before the norm."""
    heads = rate.size(0)
    width = heads * head_size
    gate, mixed, step = _wide(projected).split([width, kernel.size(0), heads], dim=-1)
    mixed = functional.silu(convolve(mixed, _wide(kernel), samples) + bias)
    x = mixed[..., :width].unflatten(-1, (heads, head_size))
    write, read = mixed[..., width:].unflatten(-1, (2, groups, -1)).unbind(-3)
    step = functional.softplus(step + step_bias)
    y = scan(x * step[..., None], step * rate, write, read, samples, chunk_size) + x * skip.view(heads, -1)
    return (y.flatten(-2) * functional.silu(gate)).to(projected.dtype)


def convolve(x: Tensor, kernel: Tensor, samples: Tensor | None) -> Tensor:
    """Causal depthwise convolution. `kernel` is [channels, width], and its last tap meets the current token."""
    length = x.size(1)
    total = x * kernel[:, -1]
    for lag in range(1, kernel.size(1)):
        earlier = functional.pad(x, (0, 0, lag, 0))[:, :length]
        if samples is not None:
            same = functional.pad(samples, (lag, 0), value=-1)[:, :length] == samples
            earlier = earlier * same[..., None]
        total = total + earlier * kernel[:, -1 - lag]
    return total


def scan(x: Tensor, decay: Tensor, write: Tensor, read: Tensor, samples: Tensor | None, chunk_size: int) -> Tensor:
    """For each sample and head, from a zero state S:  S = exp(decay) S + x write';  out = S read.

    `x` is [batch, time, heads, size] and `decay` [batch, time, heads]. `write` and `read` are
    [batch, time, groups, state], and neighbouring heads share a group.
    """
    batch, length, heads, size = x.shape
    groups = write.size(2)
    if samples is None:
        samples = torch.zeros(1, length, dtype=torch.int32, device=x.device)
    # From here on: [batch, group, head in the group, time, ...].
    x, decay, write, read = (
        tensor.movedim(1, 2).unflatten(1, (groups, -1)) for tensor in (x, decay[..., None], write, read)
    )
    samples = samples[:, None, None, :, None]

    state = x.new_zeros(batch, groups, heads // groups, size, write.size(-1))
    owner = samples[..., :1, :]  # the sample that the state belongs to
    outputs = []
    chunks = (tensor.split(chunk_size, dim=-2) for tensor in (x, decay, write, read, samples))
    for x, decay, write, read, samples in zip(*chunks, strict=True):
        since_start = decay.cumsum(-2)
        visible = (samples == samples.mT).tril()
        between = (since_start - since_start.mT).masked_fill(~visible, -torch.inf).exp()
        carried = since_start.exp() * (samples == owner)
        outputs.append((read @ write.mT * between) @ x + carried * (read @ state.mT))
        state = carried[..., -1:, :] * state + (x * between[..., -1, :, None]).mT @ write
        owner = samples[..., -1:, :]
    return torch.cat(outputs, dim=-2).flatten(1, 2).movedim(2, 1)


class GroupNorm(torch.nn.Module):
    """RMS norm over each run of `group_size` channels."""

    def __init__(self, weight: torch.nn.Parameter, group_size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.group_size, self.eps = weight, group_size, eps

    def forward(self, x: Tensor) -> Tensor:
        grouped = _wide(x).unflatten(-1, (-1, self.group_size))
        normed = grouped * torch.rsqrt(grouped.square().mean(-1, keepdim=True) + self.eps)
        return (normed.flatten(-2) * self.weight).to(x.dtype)
