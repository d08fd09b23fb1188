"""Inputs of a kernel, and its errors against plain FP32 torch."""

from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional

from megaplug_fast.activations import GEGLU, SQUARED_RELU, SWIGLU, ActivationFunction
from megaplug_fast.ops.projection import Adapter, Projection
from megaplug_fast.token_layout import RowShape, TokenLayout

ALONE = SimpleNamespace(size=lambda: 1)
SCALE = 1.5
GPT_OSS = ActivationFunction(gated=True, linear=1.702, clamp=7.0, offset=1.0)
OFTEN_CLAMPED = GPT_OSS._replace(clamp=0.75)
"""This is for FP32. In BF16, rounding would move values across the limit, where the gradient jumps."""


class Bench(NamedTuple):
    lengths: list
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    @property
    def batch(self):
        layout = RowShape(torch.tensor([0, *accumulate(self.lengths)]), sum(self.lengths))
        return TokenLayout(layout, ALONE, torch.device(self.device))

    @property
    def row(self):
        return self.batch.row

    def adapters(self, rank, *shapes):
        """Two matrices for each weight of those shapes, or none at rank 0."""
        sizes = [size for outputs, inputs in shapes if rank for size in ((rank, inputs), (outputs, rank))]
        return [self.weight(*size, std=0.7 * size[1] ** -0.5) for size in sizes]

    def tokens(self, width):
        return self.weight(sum(self.lengths), width, std=1)

    def weight(self, *shape, std=0.02):
        return (torch.randn(shape, device=self.device) * std).to(self.dtype)

    def each_sample(self, function, *tensors):
        pieces = zip(*(tensor.split(self.lengths) for tensor in tensors), strict=True)
        return torch.cat([function(*piece) for piece in pieces if len(piece[0])])


def compare(fast, plain, inputs, weights=()):
    """Relative errors of the outputs, then of the inputs' gradients, then of the weights'."""
    ours = [tensor.clone().requires_grad_() for tensor in (*inputs, *weights)]
    theirs = [tensor.float().clone().requires_grad_() for tensor in (*inputs, *weights)]
    for weight in ours[len(inputs) :]:
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)  # they must add to what is there
    outputs, expected = fast(*ours), plain(*theirs)
    pulls = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, pulls)
    torch.autograd.backward(expected, [pull.float().view_as(each) for pull, each in zip(pulls, expected, strict=True)])
    found = [*outputs, *(x.grad for x in ours[: len(inputs)]), *(w.main_grad - 1 for w in ours[len(inputs) :])]
    wanted = [*expected, *(x.grad for x in theirs)]
    return [error(a.detach(), b.detach()) for a, b in zip(found, wanted, strict=True)]


def error(found, wanted):
    return float((found.float().flatten() - wanted.flatten()).norm() / wanted.norm().clamp(min=1e-9))


def rms(x, gain):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain


def act(x, function):
    if function == SQUARED_RELU:
        return x.relu().square()
    gate, value = x.chunk(2, -1)
    if function.clamp:
        gate = gate.clamp(max=function.clamp)
        return gate * torch.sigmoid(1.702 * gate) * (value.clamp(-function.clamp, function.clamp) + 1)
    return {SWIGLU: functional.silu(gate), GEGLU: functional.gelu(gate, approximate="tanh")}[function] * value


def plain_attention(query, key, value, sinks, scale, window, mask=True):
    """One sample's, on [tokens, heads, head dim]. `mask` can hide more keys."""
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1).transpose(0, 1) for x in (key, value))
    scores = query.transpose(0, 1) @ key.mT * (scale or query.size(2) ** -0.5)
    is_seen = torch.ones_like(scores, dtype=bool).tril().triu(-(len(query) if window is None else window))
    scores = scores.masked_fill(~(is_seen & mask), -1e30)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return (scores.softmax(2)[..., : len(query)] @ value).transpose(0, 1)


def adapted(weights, factors):
    return Projection(weights, Adapter(*factors, SCALE) if factors else None)


def merged(weight, factors):
    return weight + SCALE * factors[1] @ factors[0] if factors else weight
