"""Gated DeltaNet in plain PyTorch, one sample at a time. Tensors are [batch, time, ...]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 64


def _samples(offsets: Tensor | None, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut packed rows at `offsets`. Without offsets, each row is one sample."""
    if offsets is None:
        return [tensors]
    lengths = [length for length in offsets.diff().tolist() if length]
    return list(zip(*(tensor.split(lengths, dim=1) for tensor in tensors), strict=True))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def convolve(x: Tensor, kernel: Tensor, offsets: Tensor | None) -> Tensor:
    """Causal depthwise convolution, then SiLU. `kernel` is [channels, 1, width]."""
    taps = _wide(kernel[:, 0]).unbind(-1)
    pieces: list[Any] = []
    for (sample,) in _samples(offsets, _wide(x)):
        padded = functional.pad(sample, (0, 0, len(taps) - 1, 0))
        pieces.append(sum(padded[:, lag : lag + sample.size(1)] * tap for lag, tap in enumerate(taps)))
    return functional.silu(torch.cat(pieces, dim=1))


def prepare(
    mixed: Tensor,
    beta: Tensor,
    alpha: Tensor,
    *,
    kernel: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    head_sizes: tuple[int, int],
    offsets: Tensor | None,
) -> tuple[Tensor, ...]:
    """From the input projection's parts to the recurrence's query, key, value, write strength and log decay."""
    key_size, value_size = head_sizes
    heads = beta.size(-1)
    key_width = (mixed.size(-1) - heads * value_size) // 2
    query, key, value = convolve(mixed, kernel, offsets).split([key_width, key_width, heads * value_size], dim=-1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (-1, key_size))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(heads // x.size(2), dim=2).to(mixed.dtype)

    decay = -_wide(a_log).exp() * functional.softplus(_wide(alpha) + _wide(dt_bias))
    value = value.unflatten(-1, (heads, value_size)).to(mixed.dtype)
    return unit_heads(query), unit_heads(key), value, _wide(beta).sigmoid(), decay


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """For each sample, from a zero state S:  S *= exp(g);  S += k (beta (v - S'k))';  out = S'q / sqrt(size)."""
    if used := [name for name, value in options.items() if value is not None and value is not False]:
        raise NotImplementedError(f"The reference gated delta rule does not implement {', '.join(used)}.")
    inputs = (_wide(q) * q.size(-1) ** -0.5, _wide(k), _wide(v), _wide(g), _wide(beta))
    outputs = [_scan(*(x.transpose(1, 2) for x in sample)) for sample in _samples(cu_seqlens, *inputs)]
    return torch.cat(outputs, dim=2).transpose(1, 2).to(v.dtype), None


def _scan(*sample: Tensor) -> Tensor:
    """The recurrence over [batch, heads, time, ...]. Within a chunk, the written values solve a triangular system."""
    state = sample[0].new_zeros(*sample[0].shape[:2], sample[1].size(-1), sample[2].size(-1))
    outputs = []
    for query, key, value, decay, strength in zip(*(x.split(_CHUNK, dim=2) for x in sample), strict=True):
        since_start = decay.cumsum(-1)[..., None]
        between = (since_start - since_start.mT).tril().exp().tril()  # the inner tril keeps exp from overflowing
        erased = strength[..., None] * (key @ key.mT) * between
        wanted = strength[..., None] * (value - since_start.exp() * (key @ state))
        written = torch.linalg.solve_triangular(erased.tril(-1), wanted, upper=False, unitriangular=True)
        outputs.append(since_start.exp() * (query @ state) + (query @ key.mT * between) @ written)
        state = since_start[..., -1:, :].exp() * state + (key * between[..., -1, :, None]).mT @ written
    return torch.cat(outputs, dim=2)
