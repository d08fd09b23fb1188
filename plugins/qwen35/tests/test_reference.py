"""The chunked reference against the definition, token by token."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from megaplug_qwen35.gdn import reference

OFFSETS = [0, 1, 4, 4, 67, 131, 196, 336, 336]


def by_definition(q, k, v, g, beta):
    outputs = []
    for start, end in pairwise(OFFSETS):
        state = q.new_zeros(q.size(2), k.size(3), v.size(3))
        for t in range(start, end):
            state = state * g[0, t].exp()[:, None, None]
            error = v[0, t] - torch.einsum("hkv,hk->hv", state, k[0, t])
            state = state + torch.einsum("hk,hv->hkv", k[0, t], beta[0, t, :, None] * error)
            outputs.append(torch.einsum("hkv,hk->hv", state, q[0, t]) / q.size(3) ** 0.5)
    return torch.stack(outputs)[None]


@pytest.mark.parametrize("decay", [0.01, 30.0])
def test_the_recurrence_and_its_gradients(decay):
    torch.manual_seed(0)
    q, k = functional.normalize(torch.randn(2, 1, 336, 2, 8, dtype=torch.float64), dim=-1)
    v, weights = torch.randn(2, 1, 336, 2, 6, dtype=torch.float64)
    g, beta = torch.rand(2, 1, 336, 2, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (q, k, v, -decay * g, beta)]
    ours, expected = reference.gated_delta_rule(*inputs, cu_seqlens=torch.tensor(OFFSETS))[0], by_definition(*inputs)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (ours, expected)))


def test_the_convolution_is_torchs_on_each_sample():
    torch.manual_seed(0)
    x, kernel = torch.randn(1, 336, 5), torch.randn(5, 1, 4)
    samples = [x[:, start:end].mT for start, end in pairwise(OFFSETS) if end > start]
    expected = torch.cat([functional.conv1d(s, kernel, padding=3, groups=5)[..., :-3] for s in samples], dim=2)
    torch.testing.assert_close(reference.convolve(x, kernel, torch.tensor(OFFSETS)), functional.silu(expected.mT))


def test_an_option_that_it_lacks_is_refused():
    x = torch.ones(1, 2, 1, 4)
    with pytest.raises(NotImplementedError, match="output_final_state"):
        reference.gated_delta_rule(x, x, x, x[..., 0], x[..., 0], output_final_state=True)
